"""The built-in `gsm8k` reward: is the final number right?"""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_ANSWER_MARKS = re.compile(r"(?<!#)####(?=[\s$]*-?\$?\.?\d)|\\boxed\{")


def reward(completion: str, answer: str | float) -> float | None:
    """1 for the right number, else 0. A row whose answer holds no number cannot be scored."""
    expected = final_number(str(answer))
    return None if expected is None else float(final_number(completion) == expected)


def final_number(text: str) -> Decimal | None:
    """The number after the last '####' or in the last \\boxed{}; else the last in the text."""
    text = text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    *before, last = _ANSWER_MARKS.split(text)
    numbers = _NUMBER.findall(last)
    if not numbers:
        return None
    return Decimal(re.sub("[,$]", "", numbers[0 if before else -1]))
