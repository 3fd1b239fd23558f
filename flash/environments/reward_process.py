"""A process that scores completions on its main thread, for RewardPool."""

from contextlib import suppress
from multiprocessing.connection import Connection

from flash.config.reward import RewardSpec
from flash.environments.process import connect_to_parent
from flash.environments.reward import Reward
from flash.errors import InputError


def serve(connection: Connection, spec: str | RewardSpec) -> None:
    try:
        reward = Reward(spec)
    except InputError as error:
        connection.send(error)
        return
    connection.send((reward.required_columns, reward.wants_groups))
    with suppress(EOFError, ConnectionError):
        while item := connection.recv():
            connection.send(reward.score_group(*item))


if __name__ == "__main__":
    serve(*connect_to_parent())
