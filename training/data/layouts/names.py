"""What the name of a folder, file or column says about what it holds."""

import re
from typing import Literal, NamedTuple

Role = Literal["train", "test", "validation", "unlabelled"]

# Where several splits could serve, the earlier word wins.
_ROLE_WORDS: dict[Role, str] = {
    "train": "train training trainval trn",
    "test": "test testing tests tst holdout heldout eval evaluation",
    "validation": "val valid validation validate validating dev development",
    "unlabelled": "pred predict prediction predictions inference unlabeled unlabelled unsup",
}
_ROLES = {word: role for role, text in _ROLE_WORDS.items() for word in text.split()}
_RANKS = {word: rank for rank, word in enumerate(_ROLES)}
_CONTAINER = "set|sets|data|dataset|split|dir|folder|files|images?|imgs?|photos|pics|pictures"
_JOINED = re.compile(f"({'|'.join(_ROLES)})({_CONTAINER}|labels)")
_BATCH = "batch|part|chunk|shard|fold|session|day|week|run|cam|camera|take|vol|volume"


class SplitName(NamedTuple):
    """`rest` is what else the name says: `seg` in `seg_train`, and nothing in `train_set`."""

    role: Role
    rest: str
    preference: tuple[bool, int, int]


def words(name: str) -> list[str]:
    """`TrainingSet_2` has the words training, set and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(?<![a-z])(hold|held)[ _-]out", r"\1out", spaced)
    return re.findall(r"[^\W\d_]+|\d+", spaced)


def split_name(name: str) -> SplitName | None:
    parts = [part for word in words(name) for part in _unjoined(word)]
    found = [word for word in parts if word in _ROLES]
    roles = {_ROLES[word] for word in found}
    if not roles or {"train", "test"} <= roles:
        return None
    word = min(found, key=_RANKS.__getitem__)
    rest = " ".join(part for part in parts if part not in _ROLES and not _is_filler(part))
    role = "unlabelled" if "unlabelled" in roles else _ROLES[word]
    return SplitName(role, rest, (bool(rest), _RANKS[word], len(parts)))


def role_of(name: str) -> Role | None:
    return split.role if (split := split_name(name)) else None


def is_plain_split(name: str) -> bool:
    """True of `Training Data`, and not of `test_tube`."""
    split = split_name(name)
    return split is not None and not split.rest


def is_container(name: str) -> bool:
    """True of `images` and `PetImages`, which say that files are there, and not of what."""
    return any(re.fullmatch(_CONTAINER, word) for word in words(name))


def is_batch(name: str) -> bool:
    """True of `2024-05`, `part_1` and `images2`, which only portion files out."""
    pattern = rf"(19|20)\d\d(\d{{4}})?( \d+)*|(.* )?({_BATCH}|{_CONTAINER}) \d+"
    return re.fullmatch(pattern, " ".join(words(name))) is not None


def means_masks(name: str) -> bool:
    pattern = "(seg(mentation)? ?)?(masks?|labels|annotations?|trimaps|gt|ground ?truth)"
    return re.fullmatch(pattern, " ".join(words(name))) is not None


def means_unlabelled(name: str) -> bool:
    return name.lower() in ("unlabeled", "unlabelled")


def means_no_class(name: str) -> bool:
    return (
        name.lower() in ("unknown", "unsorted", "unclassified", "-1")
        or is_plain_split(name)
        or all(re.fullmatch(_CONTAINER, word) for word in words(name) or [name])
    )


def _unjoined(word: str) -> tuple[str, ...]:
    return match.groups() if (match := _JOINED.fullmatch(word)) else (word,)


def _is_filler(word: str) -> bool:
    return word.isdecimal() or re.fullmatch(_CONTAINER, word) is not None
