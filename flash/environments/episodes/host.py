"""A process that holds many episodes at once, for EpisodePool.

Its event loop has a thread of its own, which leaves the main one free for scoring.
"""

import asyncio
import os
import threading
import traceback
from contextlib import AsyncExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from flash.environments.episodes.limits import Runner
from flash.environments.episodes.session import (
    NO_TURNS,
    EpisodeError,
    LoadedEnvironment,
    Session,
    connect_tools,
    load_code,
)
from flash.environments.episodes.spec import EpisodeSpec
from flash.environments.process import connect_to_parent
from flash.errors import InputError
from flash.snapshot.hooks import install_inherited

HEARTBEAT_SECONDS = 0.5


class _Host:
    def __init__(self, connection: Connection, loaded: LoadedEnvironment) -> None:
        self._connection, self._loaded = connection, loaded
        self._sessions: dict[int, Session] = {}

    async def serve(self) -> None:
        self._connection.send(self._loaded.info)
        listening = asyncio.create_task(asyncio.to_thread(self._listen, asyncio.get_running_loop()))
        while not (await asyncio.wait([listening], timeout=HEARTBEAT_SECONDS))[0]:
            self._send(None, self._loaded.runner.is_stuck)
        closing = [session.close(NO_TURNS) for session in self._sessions.values()]
        await asyncio.gather(*closing, return_exceptions=True)

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(EOFError, ConnectionError):
            while request := self._connection.recv():
                asyncio.run_coroutine_threadsafe(self._respond(*request), loop)

    async def _respond(self, episode: int, method: str, argument: Any) -> None:
        try:
            if method == "start":
                self._sessions[episode] = Session(self._loaded, argument)
                result = await self._sessions[episode].start()
            elif method == "close":
                await self._sessions.pop(episode).close(argument)
                result = None
            else:
                result = await getattr(self._sessions[episode], method)(argument)
            self._send(episode, result)
        except EpisodeError as error:
            self._send(episode, error)
        except Exception:  # Such as a message that cannot be pickled.
            self._send(episode, EpisodeError(traceback.format_exc().strip()))

    def _send(self, episode: int | None, result: Any) -> None:
        with suppress(ConnectionError):
            self._connection.send((episode, result))


def main(connection: Connection, spec: EpisodeSpec) -> None:
    async def serve() -> None:
        async with AsyncExitStack() as stack:
            try:
                by_name = await connect_tools(spec, tools, stack)
                loaded = LoadedEnvironment(spec, environment, by_name, runner)
            except InputError as error:
                connection.send(error)
            else:
                await _Host(connection, loaded).serve()

    def run_loop() -> None:
        try:
            asyncio.run(serve())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        runner.stop()

    try:
        environment, tools = load_code(spec)
    except InputError as error:
        connection.send(error)
        return
    runner = Runner()
    threading.Thread(target=run_loop, daemon=True).start()
    runner.serve()


if __name__ == "__main__":
    main(*connect_to_parent())
elif __name__ == "__mp_main__":  # The user's code has spawned a process.
    install_inherited()
