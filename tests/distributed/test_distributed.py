import shutil
import subprocess
import sys

import pytest

from tests.commands.tools import ENVIRONMENT, finish, start, write_project

# A worker listens on every interface, so it only ever runs where loopback is the only one.
ISOLATED = ["unshare", "--net", "--map-root-user"]


@pytest.mark.parametrize("part", ["fit", "commands"])
@pytest.mark.slow
def test_two_devices(tmp_path, part):
    assert "all checks ran" in finish(start("-m", "tests.distributed.two_devices", part, tmp_path))


@pytest.mark.slow
def test_two_workers_train_to_equal_weights_and_survive_a_kill(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace")
    write_project(tmp_path, "epochs = 12\n")
    command = [
        *ISOLATED,
        sys.executable,
        "-m",
        "tests.distributed.two_workers",
        "conduct",
        tmp_path,
    ]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert "all checks ran" in result.stdout, result.stderr[-4000:]
