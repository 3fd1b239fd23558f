"""Two reward functions as TRL's GRPOTrainer takes them."""

import re


def correct(completions: list[list[dict]], total: list[int], **kwargs: object) -> list[float]:
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, total, strict=True)]


def brief(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    return [max(0.0, 1 - len(ids) / 24) for ids in completion_ids]
