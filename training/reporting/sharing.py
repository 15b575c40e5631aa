"""Shares an evaluation's batches among devices and machines."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gbn_keras.evaluation.executor import BatchResult, Work
from training.cluster import Cluster


class ClusterExecutor:
    """Every machine gets every result."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.slots = cluster, cluster.replicas

    def run(self, batches: Sequence[Work]) -> list[BatchResult]:
        rank, size = self.cluster.rank, self.cluster.size
        own = _side_by_side(batches[rank::size], self.cluster)
        if size == 1:
            return own
        by_machine = [_unpacked(message) for message in self.cluster.gather(_packed(own))]
        return [by_machine[number % size][number // size] for number in range(len(batches))]


def _side_by_side(batches: Sequence[Work], cluster: Cluster) -> list[BatchResult]:
    devices = cluster.local_devices

    def on_device(number: int) -> BatchResult:
        with cluster.on_device(devices[number % len(devices)]):
            return batches[number]()

    if len(batches) == 1:
        return [on_device(0)]
    with ThreadPoolExecutor(len(devices)) as threads:
        return list(threads.map(on_device, range(len(batches))))


def _packed(results: list[BatchResult]) -> bytes:
    stream = io.BytesIO()
    np.savez(stream, *(np.asarray(value) for result in results for value in result))
    return stream.getvalue()


def _unpacked(message: bytes) -> list[BatchResult]:
    with np.load(io.BytesIO(message), allow_pickle=False) as arrays:
        values: list[Any] = [array if array.ndim else array.item() for array in arrays.values()]
    width = len(BatchResult._fields)
    return [BatchResult(*values[at : at + width]) for at in range(0, len(values), width)]
