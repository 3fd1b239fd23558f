"""A reward as verl's `custom_reward_function` takes it."""

import re


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None
) -> dict:
    if data_source != "larger":
        raise NotImplementedError(f"No reward for {data_source}")
    numbers = re.findall(r"\d+", solution_str)
    pred = numbers[0] if numbers else "[none]"
    acc = pred == ground_truth
    commits = len(set(numbers)) == 1
    return {"score": 0.8 * acc + 0.2 * commits, "acc": acc, "pred": pred}
