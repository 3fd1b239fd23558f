"""A process that scores completions on its main thread, for RewardPool."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from flash.config.reward import RewardSpec
from flash.environments.reward import Reward
from flash.errors import InputError


def serve(connection: Connection, spec: str | RewardSpec) -> None:
    try:
        reward = Reward(spec)
    except InputError as error:
        connection.send(error)
        return
    connection.send(reward.required_columns)
    with suppress(EOFError, ConnectionError):
        while item := connection.recv():
            connection.send(reward.score(*item))


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    serve(pipe, pipe.recv())
