"""One CSV of image names and labels. The images lie in its folder, or where its paths lead."""

from pathlib import Path

from gbn_core.errors import InputError
from training.data.file_trees import naming_damage, open_folder, valid_name
from training.data.layouts.choice import read_labels
from training.data.layouts.image_index import as_path
from training.data.layouts.reading import data_from_reading
from training.data.layouts.table import TABLE_SUFFIXES, read_table
from training.data.request import Request
from training.data.split import Data


def accepts(request: Request) -> bool:
    return request.path.suffix.lower() in TABLE_SUFFIXES and request.path.is_file()


def load(request: Request) -> Data:
    path = request.path
    tree = open_folder(path.parent, [path.name, *_images_elsewhere(path)])
    reading = read_labels(request.source, tree, [valid_name(path.name)])
    if reading is None:
        raise InputError(
            f"{request.source} does not pair image files with labels. Give it a column of file "
            "names and one titled `label`, and keep it in a folder that holds the images."
        )
    return data_from_reading(request, tree, reading)


def _images_elsewhere(path: Path) -> list[str]:
    with naming_damage(str(path)):
        table = read_table(path.name, path.read_bytes(), is_image=lambda cell: False)
    folder = path.parent.resolve()
    cells = set(map(as_path, table.files.cells)) if table else set()
    return [
        cell
        for cell in cells
        if (cell.startswith("../") or Path(cell).is_absolute())
        and not (folder / cell).resolve().is_relative_to(folder)
        and (folder / cell).is_file()
    ]
