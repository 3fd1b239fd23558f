"""A reward that means nothing but varies within every group, so that no trainer can skip work."""

import zlib


def reward(completion: str) -> float:
    return zlib.crc32(completion.encode()) / 2**32
