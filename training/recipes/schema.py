"""The keys of a recipe.

A default here holds where the chooser has no say, or `choose` is off. Stored runs and recipes of
format 1 rely on them, so they never change.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gbn_cli.arguments import preprocessing_of
from gbn_core.migrations import REMOVED_ARCHITECTURES
from gbn_core.names import (
    ARCHITECTURES,
    BACKBONE_KEYS,
    BACKBONES,
    GENERATIVE,
    NORMS,
    ROBUST_STAGES,
    ROBUST_WEIGHTS,
    GateLayout,
    NormName,
    Precision,
    StemStride,
    SuiteName,
    TrainingAttackName,
)

FORMAT = 2
NAMED_MODELS = (*ARCHITECTURES, *REMOVED_ARCHITECTURES, *BACKBONES, GENERATIVE)
NAMED_WEIGHTS = ("imagenet", ROBUST_WEIGHTS, "none", "auto")

ScheduleName = Literal["constant", "one-cycle", "cosine", "thirds", "plateau"]
Fitted = Literal["epochs", "train_examples", "validate_every", "examples"]


def is_architecture(model: str) -> bool:
    """Whether a recipe's `model` names an architecture, and not a file to fine-tune."""
    return model in NAMED_MODELS


def parse_radius(value: Any) -> float:
    """A positive number, or a fraction such as "8/255"."""
    try:
        numerator, _, denominator = str(value).partition("/")
        radius = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        radius = math.nan
    if not 0 < radius < math.inf:
        raise ValueError(
            f"must be a positive number on the [0, 1] scale, such as 0.3 or 8/255; got {value}"
        )
    return radius


def parse_linf_radius(value: Any) -> float:
    radius = parse_radius(value)
    if radius > 1:
        raise ValueError(
            f"of {radius:g} covers all images, which are in [0, 1]; did you mean {radius:g}/255"
        )
    return radius


def parse_size(value: Any) -> Any:
    """`"HxW"`, or one number for a square."""
    sides = value if isinstance(value, list) else str(value).lower().split("x")
    if len(sides) > 2 or not all(str(side).strip().isdecimal() and int(side) for side in sides):
        raise ValueError(f"must be HEIGHTxWIDTH, such as 32x32; got {value}")
    return [int(sides[0]), int(sides[-1])]


Radius = Annotated[float, BeforeValidator(parse_radius)]
Count = Annotated[int, Field(ge=1)]


class Recipe(BaseModel):
    """Everything that decides a run."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    format: Count = FORMAT
    version: Count = 1
    choose: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    data: str = "mnist-sample"
    train_examples: Count | None = None
    validation_examples: Count = 500
    image_size: Annotated[list[int], BeforeValidator(parse_size)] | None = None
    resize: Literal["crop", "stretch", "pad", "center-crop-bilinear"] | None = None
    data_rules: Literal[1, 2] = 2
    balance: bool = False
    crop: Annotated[int, Field(ge=0)] = 0
    erase: Annotated[float, Field(ge=0, le=1)] = 0.0
    flip: bool = False

    model: str = "lenet"
    weights: str | None = None
    stages: Annotated[int, Field(ge=1, le=4)] | None = None
    stem_stride: StemStride | None = None
    gates: GateLayout = "pooled"
    gating: Literal["soft", "hard"] = "soft"
    gated_layers: list[int] | None = None
    synchronized: bool = False
    batch_norm: bool = True
    initializer: Literal["keras", "pytorch"] = "keras"

    scale: Annotated[float, Field(gt=0)] | None = None
    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    channels_first: bool | None = None
    output: str | int | None = None
    returns: Literal["logits", "probabilities", "log-probabilities"] | None = None

    l1: Radius | None = None
    l2: Radius | None = None
    linf: Annotated[float, BeforeValidator(parse_linf_radius)] | None = None
    train_norms: Annotated[list[NormName], Field(min_length=1)] | None = None
    train_radii: dict[NormName, Radius] | None = None

    method: str = "gbn"
    robustness: Annotated[float, Field(gt=0)] = 1.0
    attack: TrainingAttackName | None = None
    steps: Count | dict[NormName, Count] = 10
    step_sizes: dict[NormName, Radius] | None = None
    random_start: bool | Annotated[float, Field(ge=0, le=1)] | None = None
    sphere_start: bool = False
    early_stop: bool | None = None
    warmup_epochs: Annotated[float, Field(ge=0)] = 0.0
    schedule: ScheduleName | list[list[float]] = "constant"
    patience: Count = 5
    averaging: Annotated[float, Field(ge=0, lt=1)] = 0.0
    keep_best: bool = False
    tied_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    method_options: dict[str, bool | int | float | str] = {}

    epochs: Count = 3
    batch_size: Count = 64
    optimizer: Literal["adam", "muon", "sgd"] = "adam"
    learning_rate: Annotated[float, Field(gt=0)] = 0.001
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.8
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    kernel_penalty: Annotated[float, Field(ge=0)] = 0.0
    precision: Precision = "auto"
    checkpoint_minutes: Annotated[float, Field(ge=0)] = 3.0
    validate_every: Count | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None
    to_fit: list[Fitted] | None = None

    suite: SuiteName = "quick"
    examples: Count = 200

    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = None
    with_method: dict[str, dict[str, Any]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_a_threat(cls, keys: dict[str, Any]) -> dict[str, Any]:
        is_settled = keys.get("choose") or keys.keys() & NORMS
        return keys if is_settled else {"l1": 10, "l2": 2, "linf": 0.3, **keys}

    @model_validator(mode="before")
    @classmethod
    def _with_the_stages_of_its_weights(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """A run is resumed without its starting weights, so they cannot say its depth then."""
        return {"stages": ROBUST_STAGES, **keys} if keys.get("weights") == ROBUST_WEIGHTS else keys

    @model_validator(mode="after")
    def _trains_on_its_own_norms(self) -> Self:
        for key in ("train_norms", "train_radii") if self.radii else ():
            if missing := set(getattr(self, key) or ()) - self.radii.keys():
                raise ValueError(
                    f"{key} names {', '.join(sorted(missing))}, which has no radius; give it one"
                )
        return self

    @model_validator(mode="after")
    def _has_a_backbone_for_its_keys(self) -> Self:
        given = [key for key in BACKBONE_KEYS if getattr(self, key) is not None]
        is_known = "model" in self.stated() and "model" not in (self.sweep or {})
        if given and is_known and self.model not in BACKBONES:
            raise ValueError(
                f"{given[0]} is for the models {' and '.join(BACKBONES)}, and the model is "
                f"{self.model}; to fine-tune a .keras file, give it as the model"
            )
        return self

    @model_validator(mode="after")
    def _has_a_file_for_its_preprocessing(self) -> Self:
        given = preprocessing_of(self).stated
        if given and is_architecture(self.model) and "model" not in (self.sweep or {}):
            raise ValueError(
                f"{min(given)} says how to call a model of your own, and the model is "
                f"{self.model}; give a .keras or .h5 file as the model, or leave it out"
            )
        return self

    def stated(self, *left_out: str) -> dict[str, Any]:
        """The keys that have a value. While `choose` is on, a default is none."""
        return self.model_dump(exclude=set(left_out), exclude_none=True, exclude_unset=self.choose)

    @property
    def auto_keys(self) -> list[str]:
        """Those that are left to the chooser by name."""
        return [key for key in ("method", "gates", "weights") if getattr(self, key) == "auto"]

    @property
    def is_open(self) -> bool:
        return self.choose or bool(self.auto_keys)

    @property
    def radii(self) -> dict[str, float]:
        return {norm: getattr(self, norm) for norm in NORMS if getattr(self, norm) is not None}

    @property
    def training_radii(self) -> dict[str, float]:
        chosen, radii = self.train_norms or NORMS, dict[Any, float](self.radii)
        radii.update(self.train_radii or {})
        return {norm: radius for norm, radius in radii.items() if norm in chosen}

    @property
    def batch_options(self) -> dict[str, Any]:
        """The keys that order and augment the training images, as arguments of `batches`."""
        return self.model_dump(include={"seed", "crop", "flip", "erase", "balance"})

    def with_steps_scaled_from(self, before: "Recipe") -> Self:
        """If only the radii have changed since `before`, the step sizes follow them."""
        if (
            not self.step_sizes
            or self.step_sizes != before.step_sizes
            or self.radii == before.radii
        ):
            return self
        sizes = {
            norm: size * self.radii[norm] / before.radii[norm]
            for norm, size in self.step_sizes.items()
            if norm in self.radii and norm in before.radii
        }
        return self.model_copy(update={"step_sizes": sizes})
