"""Which number each class gets."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from gbn_core.errors import InputError
from training.data.ordering import composed
from training.data.request import Request

_NAMES_SHOWN = 10


def placeholder_names(count: int) -> tuple[str, ...]:
    return tuple(str(label) for label in range(count))


def sorted_names(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts by code point, or by value if all are numbers, so that folder `10` is class 10."""
    ordered = sorted(set(names))
    return tuple(sorted(ordered, key=int) if all(map(str.isdecimal, ordered)) else ordered)


def folded(name: str) -> str:
    """The same for names that differ only in case or in Unicode normal form."""
    return composed(name.casefold())


def spellings(*splits: Collection[str]) -> dict[str, str]:
    """Maps the class name of each image to its commonest spelling in the first split with one."""
    counts = [Counter(map(composed, split)) for split in splits]
    # In a set of characters, `a` beside `A` are two classes.
    has_both_cases = any(
        len(name) == 1 and name != name.swapcase() and name.swapcase() in count
        for count in counts
        for name in count
    )

    def key(name: str) -> str:
        return composed(name) if has_both_cases and len(composed(name)) == 1 else folded(name)

    chosen: dict[str, str] = {}
    for count in counts:
        for name, _ in sorted(count.items(), key=lambda item: (-item[1], item[0])):
            chosen.setdefault(key(name), name)
    return {name: chosen[key(name)] for split in splits for name in set(split)}


def number_classes(request: Request, found: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    """Returns the class names to use, and the label among them of each name in `found`."""
    known = request.class_names
    if known is None:
        if request.need_train and len(found) < 2:
            raise InputError(
                f"{request.source} has only the class {listed(found)}, and training needs two or "
                "more. Give each class its own folder or label."
            )
        return tuple(found), list(range(len(found)))
    labels = _labels_among(known, found)
    unknown = [name for name in found if name not in labels]
    if not unknown:
        return known, [labels[name] for name in found]
    if known == placeholder_names(len(found)):
        return tuple(found), list(range(len(found)))
    raise InputError(
        f"{request.source} has classes that the model does not know: {listed(unknown)}. "
        f"The model's {len(known)} classes are {listed(known)}. Rename or remove the others."
    )


def _labels_among(known: Sequence[str], found: Sequence[str]) -> dict[str, int]:
    """Case is ignored, unless it is all that tells two of the model's or the data's names apart."""
    exact = {composed(name): label for label, name in enumerate(known)}
    loose = {folded(name): label for label, name in enumerate(known)}
    in_known, in_found = Counter(map(folded, known)), Counter(map(folded, found))
    labels = {}
    for name in found:
        if composed(name) in exact:
            labels[name] = exact[composed(name)]
        elif in_known[folded(name)] == in_found[folded(name)] == 1:
            labels[name] = loose[folded(name)]
    return labels


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
