"""`math`: is the final answer equivalent to the row's, by math-verify?"""

from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any

from flash.config.reward_parts import AnswerPart
from flash.data.cells import as_text, is_empty
from flash.environments.built_in import library
from flash.environments.built_in.formulas import formulas_only
from flash.environments.scorer import Check
from flash.environments.scores import CannotScore

SECONDS = 5
_LATEX_MARKS = ("\\boxed", "\\(", "\\[")


def load(part: AnswerPart, key: str) -> Check:
    library("math_verify", key, "math-verify[antlr4-9-3]")
    return Check(_is_equivalent, part.column)


def _is_equivalent(completion: str, answer: Any) -> bool | None:
    from math_verify import parse
    from math_verify.errors import TimeoutException

    if is_empty(answer):
        return None
    # A number counts by its value, however its file spelt it.
    text = str(answer) if isinstance(answer, float) else as_text(answer)
    try:
        with formulas_only():
            if not (expected := _expected(text)):
                return None
            found = parse(completion, parsing_timeout=SECONDS, raise_on_error=True)
            return any(_agree(*pair) for pair in product(expected, found))
    except TimeoutException:
        raise CannotScore(f"math-verify did not settle this answer in {SECONDS} s.") from None


@lru_cache(maxsize=256)
def _expected(answer: str) -> list[Any]:
    """math-verify finds LaTeX only between delimiters, which a column of answers seldom has."""
    from math_verify import parse

    if "\\boxed" not in answer:
        answer = answer.rpartition("####")[2].strip()
    has_marks = answer.replace("\\$", "").count("$") > 1 or any(m in answer for m in _LATEX_MARKS)
    text = answer if has_marks else f"\\boxed{{{answer}}}"
    return list(parse(text, parsing_timeout=SECONDS, raise_on_error=True))


def _agree(expected: Any, found: Any) -> bool:
    from math_verify import verify

    # SymPy raises for things that cannot be compared, such as a matrix and a number. A timeout,
    # which math-verify would otherwise call a wrong answer, is not an Exception and passes.
    with suppress(Exception):
        return bool(verify(expected, found, timeout_seconds=SECONDS, raise_on_error=True))
    return False
