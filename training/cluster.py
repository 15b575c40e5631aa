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
    """All local GPUs, on each machine in `TF_CONFIG`. TensorFlow loads on first use."""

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
        import tensorflow as tf

        if self.size > 1:
            return tf.distribute.MultiWorkerMirroredStrategy()
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        if len(devices) > 1:
            return tf.distribute.MirroredStrategy([device.name for device in devices])
        return tf.distribute.get_strategy()

    @property
    def local_devices(self) -> list[str | None]:
        """None stands for TensorFlow's own choice."""
        if self.strategy.num_replicas_in_sync == 1:
            return [None]
        return list(self.strategy.extended.worker_devices)

    def gpu_details(self) -> list[dict[str, Any]]:
        import tensorflow as tf

        gpus = tf.config.get_visible_devices("GPU")
        return [tf.config.experimental.get_device_details(gpu) for gpu in gpus]

    def describe(self) -> str:
        names = [gpu.get("device_name", "GPU") for gpu in self.gpu_details()]
        device = f"GPU ({', '.join(names)})" if names else "CPU"
        replicas = self.strategy.num_replicas_in_sync
        return (
            device if replicas == 1 else f"{device}, {replicas} replicas on {self.size} machine(s)"
        )

    def unused_gpu(self) -> str | None:
        """How to use an NVIDIA GPU that TensorFlow cannot, unless the user has hidden it."""
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if is_hidden or not shutil.which("nvidia-smi") or self.gpu_details():
            return None
        return (
            "Note: this machine has NVIDIA's driver, but TensorFlow finds no GPU. To use one, run "
            '`make gpu` or `pip install ".[gpu]"` in the clone, on Linux or WSL 2.'
        )

    def gather(self, message: bytes) -> list[bytes]:
        """Every machine's message, in order of rank. All machines must call this together."""
        if self.size == 1:
            return [message]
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

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        import tensorflow as tf

        try:
            yield
        except tf.errors.ResourceExhaustedError as error:
            raise Failure(
                f"The device ran out of room ({brief(error)}). Lower the batch size."
            ) from error
        except tf.errors.OpError as error:
            if self.size == 1:
                raise
            raise Failure(
                f"The machines lost step ({type(error).__name__}: {brief(error)}). If one has "
                "stopped, start them all again with --resume."
            ) from error

    def say(self, text: str) -> None:
        if self.is_chief:
            print(text, flush=True)
