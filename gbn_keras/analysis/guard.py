"""What every analysis owes its caller: checked arguments, and the model as it was."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import keras

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.calling.measuring import measuring
from gbn_keras.threat import NORMS, ThreatModel

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def guarded(analysis: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Checks the arguments that the analyses share, by their names."""

    @functools.wraps(analysis)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        given = inspect.signature(analysis).bind(*arguments, **options).arguments
        if not isinstance(classifier := given["classifier"], keras.Model):
            raise InputError(f"The analyses take a keras.Model; got {type(classifier).__name__}.")
        if "threat" in given and not isinstance(given["threat"], ThreatModel):
            raise InputError(f"`threat` must be a gbn.ThreatModel; got {given['threat']!r}.")
        require_choice("norm", given.get("norm", "l1"), NORMS)
        require_count("steps", given.get("steps", 1))
        require_count("seed", given.get("seed", 0), minimum=0)
        with measuring(classifier):
            return analysis(*arguments, **options)

    return call
