"""Run by the Python that has OpenEnv: serves environments on a socket that the test has opened.

`/echo` is the environment that `openenv init` writes, as it is. The others have the two further
kinds of action.
"""

import socket
import sys
from importlib import import_module, invalidate_caches

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.cli.__main__ import app as openenv
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class Move(Action):
    steps: int


class Place(Observation):
    at: int


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **_):
        self.at = seed
        return Place(at=self.at, metadata={"goal": "hidden"})

    def step(self, action):
        self.at += 6 // action.steps
        return Place(at=self.at, reward=0.5, done=self.at >= 6)


class Doubler(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("doubler")

        @tools.tool
        def double(number: int) -> int:
            """Twice a number."""
            return 2 * number

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


# Here, since the command alone spends seconds on the same imports.
openenv(["init", "echo_env"], standalone_mode=False)
invalidate_caches()
app = FastAPI()
app.mount("/echo", import_module("echo_env.server.app").app)
app.mount("/walk", create_app(Walk, Move, Place, max_concurrent_envs=2))
app.mount("/tools", create_app(Doubler, CallToolAction, CallToolObservation))
server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
server.run([socket.socket(fileno=int(sys.argv[1]))])
