import os
import socket
import socketserver
import sys
import threading
from contextlib import suppress

import pytest

from tests.remote.cluster import free_port

SECRET = "a-made-up-value-0451"
SLOW_REWARD = """
import os, time
from helpers.letters import count_letters

def reward(completion):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    print("grading with", os.environ["GRADER_PASS"])
    return count_letters(completion) / 8
"""


@pytest.fixture
def remote_project(project, monkeypatch):
    """A reward that needs a module beside it, and can be slowed down."""
    (project / "helpers").mkdir()
    letters = "def count_letters(text): return sum(c.isascii() and c.isalpha() for c in text)"
    (project / "helpers" / "letters.py").write_text(letters)
    (project / "environment.py").write_text(SLOW_REWARD)
    monkeypatch.setenv("GRADER_PASS", SECRET)
    # So that what keep_secret adds is undone.
    monkeypatch.setenv("FLASH_SECRET_VARIABLES", "")
    return project


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """The URL of a new bucket. With made-up keys and an endpoint, boto asks nobody else."""
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": s3_server,
        "AWS_ACCESS_KEY_ID": "made-up-key-id",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
    }.items():
        monkeypatch.setenv(name, value)
    name = f"bucket-{os.urandom(4).hex()}"
    s3fs.S3FileSystem(skip_instance_cache=True).mkdir(name)
    return f"s3://{name}"


class Link(socketserver.ThreadingTCPServer):
    """Forwards a port on loopback, as `kubectl port-forward` does, and can be cut."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"http://127.0.0.1:{self.server_address[1]}"
        self.is_up, self._port = True, port
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, near, _):
        with socket.create_connection(("127.0.0.1", self._port)) as far:
            threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
            self._copy(near, far)

    def _copy(self, source, target):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.is_up:
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def steps_of(run):
    return [line["step"] for line in run.metrics() if "loss" in line]


def files_holding(text, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Workers run on Linux")
