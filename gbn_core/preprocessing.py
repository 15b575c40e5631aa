"""What a user can state about a model's preprocessing, and about which output to read."""

import dataclasses
from numbers import Integral
from typing import Any, Self

import numpy as np

from gbn_core.errors import InputError, require_choice

RETURNS = ("logits", "probabilities", "log-probabilities")
_VALUES = ("scale", "mean", "std")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The arguments of `gbn.wrap`. `None` leaves a matter to be found out."""

    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels_first: bool | None = None
    output: str | int | None = None
    returns: str | None = None
    bgr: bool | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: _numbers(name, value)
            for name in _VALUES
            if (value := getattr(self, name)) is not None
        }
        scale = checked.get("scale", (1.0,))
        if len(scale) != 1 or min(scale + checked.get("std", ())) <= 0:
            raise InputError(
                "`scale` must be one positive number, and `std` positive too; got "
                f"scale={self.scale!r} and std={self.std!r}."
            )
        if "scale" in checked:
            checked["scale"] = scale[0]
        for name in ("channels_first", "bgr"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise InputError(f"`{name}` is True or False; got {value!r}.")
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
        """The arguments that were given, as JSON holds them."""
        return {
            field.name: list(value) if isinstance(value, tuple) else value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) is not None
        }

    @property
    def has_values(self) -> bool:
        return any(name in self.stated for name in _VALUES)

    def over(self, own: "Preprocessing") -> Self:
        """Completed from what a file implies. Scale, mean and deviation only hold together."""
        given = {*self.stated, *(_VALUES if self.has_values else ())}
        rest = {name: value for name, value in own.stated.items() if name not in given}
        return dataclasses.replace(self, **rest)

    def require_channels(self, channels: int) -> None:
        if self.bgr and channels != 3:
            raise InputError(f"`bgr` is for 3 channels, and the images have {channels}.")
        for name in ("mean", "std"):
            if len(values := getattr(self, name) or (0,)) not in (1, channels):
                raise InputError(
                    f"`{name}` has {len(values)} numbers, and the images have {channels} "
                    "channel(s). Give one number, or one for each channel."
                )

    def standardized(self, images: Any) -> Any:
        """Of a channels-last float32 array or tensor."""
        if self.bgr:
            images = images[..., ::-1]
        if self.scale not in (None, 1):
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


USUAL_PREPROCESSING = {
    "[0, 1]": Preprocessing(1),
    "[0, 255]": Preprocessing(255),
    "[-1, 1]": Preprocessing(1, (0.5,), (0.5,)),
    "ImageNet's": Preprocessing(1, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "Caffe's": Preprocessing(255, (103.939, 116.779, 123.68), bgr=True),
}
