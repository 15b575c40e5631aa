"""What a caller asks of a source."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gbn_core.migrations import DataRules
from training.data.file_trees import FileTree, open_tree
from training.data.split import ImageShape


@dataclass(frozen=True)
class Request:
    """The arguments of `load_data`."""

    source: str
    image_size: tuple[int, int] | None
    channels: int | None
    class_names: tuple[str, ...] | None
    need_train: bool
    choose_size: Callable[[ImageShape], tuple[int, int]] | None = None
    resize: str = "crop"
    rules: int = DataRules.CURRENT
    bit_depth: int | None = None
    split: bool = True

    def size_for(self, stored: ImageShape, default: tuple[int, int]) -> tuple[int, int]:
        """The size to bring images to, of which most are `stored` in that shape."""
        return self.image_size or (self.choose_size(stored) if self.choose_size else default)

    @property
    def path(self) -> Path:
        return Path(self.source).expanduser()

    @cached_property
    def tree(self) -> FileTree | None:
        """The folder or zip that `source` names, listed once for all the sources that look."""
        return open_tree(self.path)
