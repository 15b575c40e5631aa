"""The set of perturbations that a classifier should resist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self

from gbn_core.errors import InputError, require_count

NORM_NAMES = ("l1", "l2", "linf")


def checked_radius(norm: str, radius: object) -> float:
    if (
        isinstance(radius, bool)
        or not isinstance(radius, Real)
        or not 0 <= float(radius) < math.inf
    ):
        raise InputError(
            f"The {norm} radius must be a positive number on the [0, 1] pixel scale, "
            f"such as 8/255; got {radius!r}."
        )
    if norm == "linf" and float(radius) > 1:
        raise InputError(
            f"A linf radius of {float(radius):g} covers every image, because pixels are in "
            f"[0, 1]. Did you mean {float(radius):g}/255?"
        )
    return float(radius)


@dataclass(frozen=True)
class ThreatModel:
    """A radius for each norm in which an attacker may move an image whose pixels are in [0, 1].

    Give any non-empty subset. Domain 0 is clean; the given norms are domains 1, 2, ... in the
    order l1, l2, linf.
    """

    l1: float | None = None
    l2: float | None = None
    linf: float | None = None

    def __post_init__(self) -> None:
        if not self.radii:
            raise InputError("A threat model needs a radius, such as ThreatModel(linf=8/255).")
        for norm, radius in self.radii.items():
            if checked_radius(norm, radius) == 0:
                raise InputError(f"The {norm} radius is 0. Leave the norm out instead.")
            object.__setattr__(self, norm, float(radius))

    @classmethod
    def for_images(cls, image_shape: Sequence[int], linf: float = 4 / 255) -> Self:
        """The `linf` radius, and l1 and l2 radii of like strength for images of this shape.

        With d values in an image, `l1 = 0.125 * linf * d` and `l2 = 0.3 * linf * sqrt(d)`. At 8/255
        that is about CIFAR-10's usual 12 and 0.5.
        """
        if not isinstance(image_shape, Sequence) or len(image_shape) != 3:
            raise InputError(f"`image_shape` must be (height, width, channels); got {image_shape}.")
        for axis, size in enumerate(image_shape):
            require_count(f"image_shape[{axis}]", size)
        linf, values = checked_radius("linf", linf), math.prod(image_shape)
        return cls(l1=0.125 * linf * values, l2=0.3 * linf * math.sqrt(values), linf=linf)

    @property
    def radii(self) -> dict[str, float]:
        return {norm: getattr(self, norm) for norm in NORM_NAMES if getattr(self, norm) is not None}

    @property
    def norms(self) -> tuple[str, ...]:
        return tuple(self.radii)

    @property
    def num_domains(self) -> int:
        return 1 + len(self.radii)

    def domain(self, norm: str) -> int:
        return 1 + self.norms.index(norm)
