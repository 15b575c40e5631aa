"""Downloads from a hub of the test's own. The client reads its settings on import."""

import hashlib
import http.server
import subprocess
import sys
import threading

import pytest

from tests.helpers import ROOT

CONTENT = b"weights"
# The client's pauses between its tries would take half a minute.
TRAIN = "import sys, time, training.run; time.sleep = id; sys.exit(training.run.main(sys.argv[1:]))"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_file = self.path.endswith("model.safetensors")
        self.server.requests += is_file
        is_served = is_file and self.server.requests > self.server.refusals
        self.send_response(200 if is_served else 503 if is_file else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(CONTENT).hexdigest())
        self.send_header("Content-Length", str(len(CONTENT) if is_served else 0))
        self.end_headers()
        return is_served

    def do_GET(self):
        if self.do_HEAD():
            self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def python(hub, home, *arguments):
    environment = {
        "PYTHONPATH": str(ROOT),
        "HF_HOME": str(home),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_busy_hub_is_asked_again(hub, tmp_path):
    hub.refusals = 2
    script = (
        "from gbn_keras.models.imagenet_weights import weights_file;"
        "print(weights_file('resnet18', 'imagenet').read_text())"
    )
    assert python(hub, tmp_path, script).stdout.strip() == CONTENT.decode()


def test_a_hub_that_stays_busy_ends_in_one_error_that_says_how_to_go_on(hub, tmp_path):
    hub.refusals = 1000
    result = python(hub, tmp_path, TRAIN, "--model", "resnet18", "--out", tmp_path / "run")
    assert result.returncode == 2 and not (tmp_path / "run").exists()
    assert hub.requests > 2 and "Traceback" not in result.stderr
    for text in ("huggingface.co/timm/resnet18.a1_in1k/", "--weights FILE", "--weights none"):
        assert text in result.stderr.splitlines()[-1]
