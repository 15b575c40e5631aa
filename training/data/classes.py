"""The names of classes: their order and their spelling."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from training.data.ordering import composed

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


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
