"""A real Ray cluster on loopback, with token authentication."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

from flash.hardware.processes import ProcessFamily

NODE = Path(__file__).with_name("ray_node.py")
PORTS = ("dashboard_agent_listen_port", "min_worker_port", "max_worker_port")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    def __init__(self, variables=()):
        # Ray's sockets are in here, and their paths have to be short.
        self._folder = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        self.folder, self.token = Path(self._folder.name), os.urandom(16).hex()
        self.port, self._gcs = free_port(), free_port()
        self.address, self.nodes = f"http://127.0.0.1:{self.port}", []
        self._variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray's name for "listen on loopback only", on Linux too.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "DASHBOARD_METRIC_PORT": str(free_port()),
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "200",
            **dict(variables),
        }
        self._base = dict(os.environ)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes.copy()):
            self.kill(node)
        self._folder.cleanup()

    def start_head(self, **resources):
        own = {"gcs_server_port": self._gcs, "no_monitor": True, "include_dashboard": True}
        own |= {"dashboard_host": "127.0.0.1", "dashboard_port": self.port}
        return self._start(own | resources, {}, None)

    def add_node(self, variables=(), cwd=None, **resources):
        # One log monitor serves a machine.
        own = {"gcs_address": f"127.0.0.1:{self._gcs}", "include_log_monitor": False}
        return self._start(own | resources, dict(variables), cwd)

    def kill(self, node):
        """As a power cut would: nothing on it gets to say a word."""
        family = ProcessFamily(node.pid)
        members = family.members()
        for signal in ("suspend", "kill"):
            for process in members:
                with suppress(Exception):
                    getattr(process, signal)()
        family.end()
        node.wait()
        self.nodes.remove(node)

    def get(self, route, **query):
        headers = {"Authorization": f"Bearer {self.token}"}
        url = f"{self.address}/api/{route}"
        return httpx.get(url, params=query, headers=headers, timeout=60).raise_for_status().json()

    def _start(self, options, variables, cwd):
        log, before = self.folder / f"node-{os.urandom(2).hex()}.log", self._node_ids()
        own = {"node_ip_address": "127.0.0.1", "temp_dir": str(self.folder), "num_gpus": 0}
        own |= {"object_store_memory": 200_000_000, **dict.fromkeys(PORTS, 0)}
        with log.open("w") as output:
            node = subprocess.Popen(
                [sys.executable, "-P", NODE, json.dumps(own | options)],
                cwd=cwd or self.folder,
                env=self._base | self._variables | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.nodes.append(node)
        deadline = time.monotonic() + 240
        while not self._node_ids() - before:
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        return node

    def _node_ids(self):
        with suppress(httpx.HTTPError):
            return {node["node_id"] for node in self.get("v0/nodes")["data"]["result"]["result"]}
        return set()
