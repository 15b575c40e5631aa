"""The devices and machines that share a command's work."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from gbn_cli.commands import Failure
from gbn_core.errors import InputError, brief


class Cluster:
    """All local GPUs, on each machine in `TF_CONFIG`; on JAX, one device. Keras loads late."""

    def __init__(self) -> None:
        try:
            config = json.loads(os.environ.get("TF_CONFIG") or "{}")
            tasks = [
                (job, index)
                for job in ("chief", "worker")
                for index in range(len(config.get("cluster", {}).get(job, ())))
            ]
            self.size = max(len(tasks), 1)
            self.rank = (
                tasks.index((config["task"]["type"], config["task"]["index"])) if tasks else 0
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                'TF_CONFIG must be JSON like {"cluster": {"worker": ["HOST:PORT", ...]}, "task": '
                '{"type": "worker", "index": 0}}, with its task in its cluster. Mend or unset it.'
            ) from error

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @cached_property
    def strategy(self) -> Any:
        """The `tf.distribute` strategy, or None on JAX."""
        if _is_on_jax():
            if self.size > 1:
                raise InputError(
                    "Several machines can work together only on TensorFlow. Unset TF_CONFIG, or "
                    "set KERAS_BACKEND=tensorflow."
                )
            return None
        import tensorflow as tf

        if self.size > 1:
            return tf.distribute.MultiWorkerMirroredStrategy()
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        if len(devices) > 1:
            return tf.distribute.MirroredStrategy([device.name for device in devices])
        return tf.distribute.get_strategy()

    def connect(self) -> None:
        """Several machines must meet before TensorFlow does any work."""
        if self.size > 1:
            _ = self.strategy

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the variables that all replicas share are made."""
        return contextlib.nullcontext() if self.strategy is None else self.strategy.scope()

    @property
    def replicas(self) -> int:
        return 1 if self.strategy is None else self.strategy.num_replicas_in_sync

    @property
    def local_devices(self) -> list[str | None]:
        """None stands for the backend's own choice."""
        return [None] if self.replicas == 1 else list(self.strategy.extended.worker_devices)

    def on_device(self, name: str | None) -> contextlib.AbstractContextManager[Any]:
        """The context in which work runs on one of `local_devices`."""
        if name is None:
            return contextlib.nullcontext()
        import tensorflow as tf

        return tf.device(name)

    def gpu_details(self) -> list[dict[str, Any]]:
        """Each local GPU's `device_name` and `compute_capability`, as far as they are known."""
        if _is_on_jax():
            return _jax_gpu_details()
        import tensorflow as tf

        gpus = tf.config.get_visible_devices("GPU")
        return [tf.config.experimental.get_device_details(gpu) for gpu in gpus]

    def describe(self) -> str:
        names = [gpu.get("device_name", "GPU") for gpu in self.gpu_details()]
        device = f"GPU ({', '.join(names)})" if names else "CPU"
        if self.replicas > 1:
            return f"{device}, {self.replicas} replicas on {self.size} machine(s)"
        return f"{device}, on JAX" if _is_on_jax() else device

    def unused_gpu(self) -> str | None:
        """How to use an NVIDIA GPU that the backend cannot, unless the user has hidden it."""
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if is_hidden or not shutil.which("nvidia-smi") or self.gpu_details():
            return None
        if _is_on_jax():
            return (
                "Note: this machine has NVIDIA's driver, but JAX finds no GPU. Install jax[cuda12]."
            )
        return (
            "Note: this machine has NVIDIA's driver, but TensorFlow finds no GPU. To use one, run "
            '`make gpu` or `pip install ".[gpu]"` in the clone, on Linux or WSL 2.'
        )

    def gather(self, message: bytes) -> list[bytes]:
        """Every machine's message, in order of rank. All machines must call this together."""
        if self.size == 1:
            return [message]
        self.connect()
        import numpy as np
        import tensorflow as tf

        def from_first_replica(values: np.ndarray) -> np.ndarray:
            local = iter([values, *[values[:0]] * len(self.local_devices)])
            spread = self.strategy.experimental_distribute_values_from_function(
                lambda context: tf.constant(next(local))
            )
            return self.strategy.gather(spread, axis=0).numpy()

        lengths = from_first_replica(np.array([len(message)], "int64"))
        # Collectives carry no bytes, so the message travels as whole words.
        words = np.frombuffer(message.ljust(len(message) // 8 * 8 + 8, b"\0"), "int64")
        joined = from_first_replica(words).tobytes()
        starts = np.cumsum([0, *(lengths[:-1] // 8 * 8 + 8)])
        return [
            joined[start : start + length] for start, length in zip(starts, lengths, strict=True)
        ]

    def from_chief(self, message: bytes) -> bytes:
        return self.gather(message if self.is_chief else b"")[0]

    def reporting_failures(self) -> contextlib.AbstractContextManager[None]:
        """Gives one message when a device runs out of memory, or another machine stops."""
        return _reporting_on_jax() if _is_on_jax() else _reporting_on_tensorflow(self.size)

    def say(self, text: str) -> None:
        if self.is_chief:
            print(text, flush=True)


def _is_on_jax() -> bool:
    import keras

    return keras.backend.backend() == "jax"


def _jax_gpu_details() -> list[dict[str, Any]]:
    import jax

    device = jax.devices()[0]
    if device.platform != "gpu":
        return []
    # An AMD card has a name such as "gfx90a" here.
    parts = str(device.compute_capability).split(".")
    capability = tuple(int(part) if part.isdecimal() else 0 for part in parts)
    return [{"device_name": device.device_kind, "compute_capability": capability}]


def _out_of_memory(error: Exception) -> Failure:
    return Failure(f"The device ran out of room ({brief(error)}). Lower the batch size.")


@contextlib.contextmanager
def _reporting_on_jax() -> Iterator[None]:
    import jax

    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        # JAX has one class for all failures, and starts the message with the status code.
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        raise _out_of_memory(error) from error


@contextlib.contextmanager
def _reporting_on_tensorflow(machines: int) -> Iterator[None]:
    import tensorflow as tf

    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise _out_of_memory(error) from error
    except tf.errors.OpError as error:
        if machines == 1:
            raise
        raise Failure(
            f"The machines lost step ({type(error).__name__}: {brief(error)}). If one has "
            "stopped, start them all again; gbn-train needs --resume."
        ) from error
