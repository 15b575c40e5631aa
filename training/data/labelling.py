"""Which of a model's outputs each class of the data is."""

import functools
import importlib.metadata
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gbn_core.errors import InputError
from training.data.classes import folded, listed, placeholder_names
from training.data.ordering import composed
from training.data.request import Request
from training.data.split import Data, Labelling

BY_NAME, BY_NUMBER, BY_SYNSET, BY_POSITION = "name", "number", "ImageNet synset", "position"
# With 1,001 outputs, the first is TensorFlow's background class.
IMAGENET_OUTPUTS = (1000, 1001)
CLASSES_FILE = "--classes FILE, with a class on each line in the order of the model's outputs"

_SYNSET = re.compile(r"n\d{8}(?!\d)")
# As in `n01440764 tench` and `0: cat`.
_LEADING_ID = re.compile(r"^(n\d{8}|\d+)[\s:.,_-]+")
_SYNSETS_FILE = "tensorflow_datasets/datasets/imagenet2012/labels.txt"


def number_classes(request: Request, found: Sequence[str]) -> Labelling:
    """As the request's model does, or else in the order of `found`."""
    if request.class_names is not None:
        return match_classes(request.source, found, request.class_names)
    if request.need_train and len(found) < 2:
        raise InputError(
            f"{request.source} has only the class {listed(found)}, and training needs two or "
            "more. Give each class its own folder or label."
        )
    return _by_position(found)


def match_classes(source: str, found: Sequence[str], known: tuple[str, ...]) -> Labelling:
    """Position counts only if the model has no names, and as many outputs as there are classes.

    Args:
        known: A name for each output. A model without names has `placeholder_names`.
    """
    has_names = known != placeholder_names(len(known))
    ways = {BY_NAME: _name_finder(known)} if has_names else {}
    # A model whose classes are called 1 to 9 has no class 0.
    if not has_names or not any(map(str.isdecimal, known)):
        ways[BY_NUMBER] = lambda name: [int(name)] if name.isdecimal() else []
    if len(known) in IMAGENET_OUTPUTS and not any(map(_SYNSET.match, known)):
        ways[BY_SYNSET] = functools.partial(_by_synset, len(known))

    labels, bases = {}, set()
    for name in found:
        for basis, find in ways.items():
            if outputs := [output for output in find(name) if output < len(known)]:
                _require_one(source, name, outputs)
                labels[name] = outputs[0]
                bases.add(basis)
                break
    # Of two classes that claim one output, only that with its very name keeps it.
    claims = Counter(labels.values())
    unknown = [
        name
        for name in found
        if name not in labels
        or (claims[labels[name]] > 1 and composed(name) != composed(known[labels[name]]))
    ]
    if not unknown:
        own = {} if has_names else {label: name for name, label in labels.items()}
        names = tuple(own.get(label, name) for label, name in enumerate(known))
        return Labelling(names, labels, " and ".join(sorted(bases)))
    if not has_names and len(found) == len(known):
        return _by_position(found)
    described = (
        f"The model's {len(known):,} classes are {listed(known)}. Rename or remove the others, or"
        if has_names
        else f"The data has {len(found):,} classes, and the model has {len(known):,} outputs and "
        "stores no names. Call each class by its output's number, or"
    )
    raise InputError(
        f"{source} has classes that the model does not know: {listed(unknown)}. {described} give "
        f"{CLASSES_FILE}."
    )


def match_numbers(source: str, present: Iterable[int], known: tuple[str, ...]) -> Labelling:
    """Bare numbers are the model's own labels, unless they are all among its classes' names."""
    found = [str(number) for number in sorted(present)]
    if set(found) <= set(known):
        return match_classes(source, found, known)
    if int(found[-1]) >= len(known):
        raise InputError(
            f"{source} has labels up to {found[-1]}, and the model has {len(known)} classes. Use "
            f"data whose labels run from 0 to {len(known) - 1}, or list its labels in "
            f"{CLASSES_FILE}."
        )
    return Labelling(known, {name: int(name) for name in found}, BY_NUMBER)


def for_outputs(data: Data, source: str, count: int) -> Data:
    """Data that was loaded with its own numbering, for a model with `count` nameless outputs."""
    known = placeholder_names(count)
    if data.test.names is None and data.class_names == placeholder_names(len(data.class_names)):
        labelling = match_numbers(source, np.unique(data.test.labels), known)
    else:
        labelling = match_classes(source, data.class_names, known)
    labels = labelling.of(data.class_names)
    train, test = (replace(s, labels=labels[s.labels]) for s in (data.train, data.test))
    return replace(data, train=train, test=test, class_names=labelling.names, labelling=labelling)


def _by_position(found: Sequence[str]) -> Labelling:
    return Labelling(tuple(found), {name: at for at, name in enumerate(found)}, BY_POSITION)


def _require_one(source: str, name: str, outputs: list[int]) -> None:
    if len(outputs) > 1:
        raise InputError(
            f"The class {name!r} of {source} may be the model's output "
            f"{' or '.join(map(str, outputs[:10]))}, which share that name. Call it by its "
            f"output's number, or give {CLASSES_FILE}."
        )


def _name_finder(known: Sequence[str]) -> Callable[[str], list[int]]:
    """The closest spelling wins: ImageNet's `cardigan` is a garment, and its `Cardigan` a dog."""

    def synonyms(name: str) -> list[str]:
        parts = (part.strip(" '\"") for part in _LEADING_ID.sub("", name).split(","))
        return [part for part in parts if not part.isdecimal()]

    def loose(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", folded(name))

    def synset(name: str) -> str:
        return match[0] if (match := _SYNSET.match(name)) else ""

    indices = []
    for spell in (composed, folded, loose, synset):
        for parts in (lambda name: [name], lambda name: synonyms(name)[:1], synonyms):
            index = defaultdict(list)
            for label, name in enumerate(known):
                for key in set(map(spell, parts(name))) - {""}:
                    index[key].append(label)
            indices.append((spell, index))
    return lambda name: next(
        (index[key] for to, index in indices if (key := to(name)) in index), []
    )


def _by_synset(outputs: int, name: str) -> list[int]:
    match = _SYNSET.match(name)
    place = _imagenet_synsets().get(match[0]) if match else None
    return [] if place is None else [place + outputs - IMAGENET_OUTPUTS[0]]


@functools.cache
def _imagenet_synsets() -> dict[str, int]:
    """Read without importing the package, which takes seconds."""
    file = importlib.metadata.distribution("tensorflow-datasets").locate_file(_SYNSETS_FILE)
    return {synset: place for place, synset in enumerate(Path(str(file)).read_text().split())}
