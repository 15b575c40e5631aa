"""Which number each class gets."""

from collections.abc import Iterable, Sequence

from gbn_core.errors import InputError
from training.data.request import Request

_NAMES_SHOWN = 10


def placeholder_names(count: int) -> tuple[str, ...]:
    return tuple(str(label) for label in range(count))


def sorted_names(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts by code point, or by value if all are numbers, so that folder `10` is class 10."""
    ordered = sorted(set(names))
    return tuple(sorted(ordered, key=int) if all(map(str.isdecimal, ordered)) else ordered)


def number_classes(request: Request, found: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    """Returns the class names to use, and the label among them of each name in `found`."""
    known = request.class_names
    if known is None:
        if request.need_train and len(found) < 2:
            raise InputError(
                f"{request.source} has only the class {_listed(found)}, and training needs two or "
                "more. Give each class its own folder or label."
            )
        return tuple(found), list(range(len(found)))
    labels = {name: label for label, name in enumerate(known)}
    unknown = [name for name in found if name not in labels]
    if not unknown:
        return known, [labels[name] for name in found]
    if known == placeholder_names(len(found)):
        return tuple(found), list(range(len(found)))
    raise InputError(
        f"{request.source} has classes that the model does not know: {_listed(unknown)}. "
        f"The model's {len(known)} classes are {_listed(known)}. Rename or remove the others."
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
