"""A folder or zip of images, labelled by class folders or by CSV files."""

from training.data.layouts.choice import read_layout
from training.data.layouts.reading import data_from_reading
from training.data.request import Request
from training.data.split import Data


def accepts(request: Request) -> bool:
    return request.tree is not None


def load(request: Request) -> Data:
    assert request.tree is not None
    return data_from_reading(request, request.tree, read_layout(request, request.tree))
