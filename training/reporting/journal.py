"""Keeps an evaluation's finished pieces on disk, and shares the rest among devices and machines."""

import contextlib
import io
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from gbn_keras.evaluation.campaign import Finding
from training.cluster import Cluster
from training.formats import replacing

Jobs = dict[str, Callable[[], Finding]]


class FolderJournal:
    """Only the chief reads or writes `folder`."""

    def __init__(self, folder: Path, cluster: Cluster) -> None:
        self.folder, self.cluster = folder, cluster
        self.slots = cluster.strategy.num_replicas_in_sync

    def findings(self, jobs: Jobs) -> list[Finding]:
        known = _unpack(self.cluster.from_chief(_pack(self._stored(jobs))))
        pending = [name for name in jobs if name not in known]
        devices = self.cluster.local_devices
        for at in range(0, len(pending), self.slots):
            mine = pending[at : at + self.slots][self.cluster.rank :: self.cluster.size]
            done = dict(
                zip(mine, _side_by_side([jobs[name] for name in mine], devices), strict=True)
            )
            for message in self.cluster.gather(_pack(done)):
                for name, finding in _unpack(message).items():
                    known[name] = finding
                    self._store(name, finding)
        return [known[name] for name in jobs]

    def _stored(self, jobs: Jobs) -> dict[str, Finding]:
        found: dict[str, Finding] = {}
        for name in jobs if self.cluster.is_chief else ():
            # A missing or damaged piece is simply attacked again.
            with contextlib.suppress(OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError):
                found |= _unpack((self.folder / f"{name}.npz").read_bytes())
        return found

    def _store(self, name: str, finding: Finding) -> None:
        if self.cluster.is_chief:
            self.folder.mkdir(exist_ok=True)
            with replacing(self.folder / f"{name}.npz") as stream:
                stream.write(_pack({name: finding}))


def _side_by_side(jobs: list[Callable[[], Finding]], devices: list[str | None]) -> list[Finding]:
    def on_device(number: int) -> Finding:
        with tf.device(devices[number % len(devices)]):
            return jobs[number]()

    if len(jobs) == 1:
        return [on_device(0)]
    with ThreadPoolExecutor(len(devices)) as threads:
        return list(threads.map(on_device, range(len(jobs))))


def _pack(findings: dict[str, Finding]) -> bytes:
    arrays = {
        f"{name}/{key}": np.asarray(value)
        for name, finding in findings.items()
        for key, value in finding._asdict().items()
    }
    stream = io.BytesIO()
    np.savez(stream, **arrays)  # type: ignore[arg-type]
    return stream.getvalue()


def _unpack(content: bytes) -> dict[str, Finding]:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return {
            name: Finding(
                arrays[f"{name}/rows"],
                arrays[f"{name}/images"],
                int(arrays[f"{name}/without_start"]),
            )
            for name in {key.partition("/")[0] for key in arrays}
        }
