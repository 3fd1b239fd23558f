"""The reward. It gets the arguments it names: completion, prompt, or any column of the data."""

import re


def reward(completion: str, answer: str) -> dict[str, float]:
    reply = completion.strip(" .\n")
    opening = re.match(r"\d+", reply)
    correct = float(opening is not None and opening[0] == answer)
    # Partial credit lets the model learn before it ever gets a reply exactly right.
    direct = 0.5 + 0.5 * len(opening[0]) / len(reply) if opening else 0.0
    return {"score": (correct + direct) / 2, "correct": correct, "direct": direct}
