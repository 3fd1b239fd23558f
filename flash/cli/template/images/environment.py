"""The reward. It could also name `images`, and would get the row's pictures from Pillow."""

import re


def reward(completion: str, answer: str) -> dict[str, float]:
    number = re.search(r"\d+", completion)
    correct = float(number is not None and number[0] == answer)
    bare = float(completion.strip() == number[0]) if number else 0.0
    return {"score": 0.8 * correct + 0.2 * bare, "correct": correct, "bare": bare}
