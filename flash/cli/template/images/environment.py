"""The reward. It could also name `images`, and would get the row's pictures as Pillow's."""

import re


def reward(completion: str, answer: str) -> float:
    number = re.search(r"\d+", completion)
    return float(number is not None and number[0] == answer)
