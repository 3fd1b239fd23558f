"""The reward. It gets the arguments it names: completion, prompt, or any column of the data."""

import re


def reward(completion: str, answer: str) -> dict[str, float]:
    numbers = re.findall(r"\d+", completion)
    correct = float(numbers[:1] == [answer])
    # Partial credit lets the model learn before it ever gets a reply exactly right.
    brevity = min(1.0, len(answer) / max(1, len(completion.strip(" .\n"))))
    return {"score": correct * (1 + brevity) / 2, "correct": correct, "brevity": brevity}
