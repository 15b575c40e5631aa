"""What a caller asks of a source."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from training.data.file_trees import FileTree, open_tree


@dataclass(frozen=True)
class Request:
    """The arguments of `load_data`."""

    source: str
    image_size: tuple[int, int] | None
    channels: int | None
    class_names: tuple[str, ...] | None
    need_train: bool

    @property
    def path(self) -> Path:
        return Path(self.source).expanduser()

    @cached_property
    def tree(self) -> FileTree | None:
        """The folder or zip that `source` names, listed once for all the sources that look."""
        return open_tree(self.path)
