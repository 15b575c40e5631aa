"""Two real workers. Run as a script inside a network namespace that has only loopback."""

import fcntl
import json
import socket
import struct
import sys
from pathlib import Path

import numpy as np

WORKERS = ["127.0.0.1:23451", "127.0.0.1:23452"]
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def tf_config(index):
    return json.dumps({"cluster": {"worker": WORKERS}, "task": {"type": "worker", "index": index}})


def work(record, arguments):
    """One worker, which also notes the weights that it ended with."""
    from training import run
    from training.runs.loop import Loop

    train = Loop.run

    def recording(self):
        warnings = train(self)
        np.save(
            record, np.concatenate([each.ravel() for each in self.model.classifier.get_weights()])
        )
        return warnings

    Loop.run = recording
    return run.main(arguments)


def conduct(folder):
    from tests.commands.tools import ENVIRONMENT, finish, history, report, start, wait_for

    assert [name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl"))] == [
        "lo"
    ]
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))

    def launch():
        return [
            start(
                "-m", "tests.distributed.two_workers", "work", folder / f"{index}.npy",
                folder / "recipe.toml", "--out", folder / f"out{index}", "--resume",
                env=ENVIRONMENT | {"TF_CONFIG": tf_config(index)},
            )
            for index in range(2)
        ]  # fmt: skip

    run = folder / "out0"
    chief, other = launch()
    try:
        wait_for(chief, run, "checkpoints/epoch-*")
        other.kill()
        assert "--resume" in finish(chief, status=1)
        assert not (run / "report.json").exists()
        chief, other = launch()
        assert "Resuming" in finish(chief)
        finish(other)
    finally:
        chief.kill()
        other.kill()
    assert (np.load(folder / "0.npy") == np.load(folder / "1.npy")).all()
    assert [row["epoch"] for row in history(run)] == list(range(1, 13))
    assert "on 2 machine" in report(run)["settings"]["device"]
    assert 0 < report(run)["union"] < report(run)["clean"]
    assert not (folder / "out1").exists()
    print("all checks ran")


if __name__ == "__main__":
    if sys.argv[1] == "work":
        sys.exit(work(sys.argv[2], sys.argv[3:]))
    conduct(Path(sys.argv[2]))
