"""GSM8K with partial credit, since a small model seldom gets the number right."""

import re

from flash.environments.gsm8k import final_number

CLOSING = re.compile(r"answer is:?\s*\$?-?[\d,.]+\$?\.?\s*$", re.IGNORECASE)
EQUATION = re.compile(r"\d\s*[-+*/x]\s*\$?[\d.,]+\s*=\s*\$?\d")


def reward(completion: str, answer: str) -> dict[str, float]:
    correct = float(final_number(completion) == final_number(answer))
    closes = float(bool(CLOSING.search(completion)))
    works = float(bool(EQUATION.search(completion)))
    score = 0.6 * correct + 0.2 * closes + 0.2 * works
    return {"score": score, "exact_match": correct, "closing_line": closes, "shows_work": works}
