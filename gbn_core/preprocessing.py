"""What a user can state about a model's preprocessing, and about which output to read."""

import dataclasses
from numbers import Integral
from typing import Any

import numpy as np

from gbn_core.errors import InputError, require_choice

RETURNS = ("logits", "probabilities", "log-probabilities")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The arguments of `gbn.wrap`. `None` leaves a matter to be found out."""

    scale: float = 1.0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels_first: bool | None = None
    output: str | int | None = None
    returns: str | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: _numbers(name, value)
            for name in ("scale", "mean", "std")
            if (value := getattr(self, name)) is not None or name == "scale"
        }
        if len(checked["scale"]) != 1 or min(checked["scale"] + checked.get("std", ())) <= 0:
            raise InputError(
                "`scale` must be one positive number, and `std` positive too; got "
                f"scale={self.scale!r} and std={self.std!r}."
            )
        checked["scale"] = checked["scale"][0]
        if not isinstance(self.channels_first, bool | None):
            raise InputError(f"`channels_first` is True or False; got {self.channels_first!r}.")
        if isinstance(self.output, bool) or not isinstance(self.output, str | Integral | None):
            raise InputError(f"`output` is an output's name or index; got {self.output!r}.")
        if isinstance(self.output, Integral):
            checked["output"] = int(self.output)
        if self.returns is not None:
            require_choice("returns", self.returns, RETURNS)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def stated(self) -> dict[str, Any]:
        """The arguments that differ from their defaults, as JSON holds them."""
        return {
            field.name: list(value) if isinstance(value, tuple) else value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }

    def require_channels(self, channels: int) -> None:
        for name in ("mean", "std"):
            if len(values := getattr(self, name) or (0,)) not in (1, channels):
                raise InputError(
                    f"`{name}` has {len(values)} numbers, and the images have {channels} "
                    "channel(s). Give one number, or one for each channel."
                )

    def standardized(self, images: Any) -> Any:
        """Of a channels-last float32 array or tensor."""
        if self.scale != 1:
            images = images * np.float32(self.scale)
        if self.mean is not None:
            images = images - np.array(self.mean, "float32")
        return images if self.std is None else images / np.array(self.std, "float32")


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    try:
        numbers = np.asarray(value).astype("float64", casting="same_kind").ravel()
    except (TypeError, ValueError):
        numbers = np.array([])
    if not len(numbers) or not np.isfinite(numbers).all():
        raise InputError(f"`{name}` must hold finite numbers; got {value!r}.")
    return tuple(numbers.tolist())


def how_to_state(argument: str) -> str:
    """For a message that both Python and the commands show."""
    return f"`{argument}=` of gbn.wrap (--{argument.replace('_', '-')} in a command)"
