"""Shares an evaluation's pieces among devices and machines."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from gbn_keras.evaluation.journal import Finding
from training.cluster import Cluster


class ClusterJournal:
    """Every machine gets every finding."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.slots = cluster, cluster.strategy.num_replicas_in_sync

    def findings(self, jobs: dict[str, Callable[[], Finding]]) -> list[Finding]:
        mine = list(jobs)[self.cluster.rank :: self.cluster.size]
        found = _side_by_side([jobs[name] for name in mine], self.cluster.local_devices)
        if self.cluster.size == 1:
            return found
        known: dict[str, Finding] = {}
        for message in self.cluster.gather(_pack(dict(zip(mine, found, strict=True)))):
            known |= unpack(message)
        return [known[name] for name in jobs]


def _side_by_side(jobs: list[Callable[[], Finding]], devices: list[str | None]) -> list[Finding]:
    def on_device(number: int) -> Finding:
        with tf.device(devices[number % len(devices)]):
            return jobs[number]()

    if len(jobs) == 1:
        return [on_device(0)]
    with ThreadPoolExecutor(len(devices)) as threads:
        return list(threads.map(on_device, range(len(jobs))))


def _pack(findings: dict[str, Finding]) -> bytes:
    arrays: dict[str, Any] = {
        f"{name}/{key}": value
        for name, finding in findings.items()
        for key, value in finding._asdict().items()
        if value is not None
    }
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def unpack(content: bytes) -> dict[str, Finding]:
    fields: dict[str, dict[str, Any]] = {}
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        for path, array in arrays.items():
            name, _, key = path.partition("/")
            fields.setdefault(name, {})[key] = array if array.ndim else array.item()
    return {name: Finding(**values) for name, values in fields.items()}
