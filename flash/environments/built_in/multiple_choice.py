"""`multiple_choice`: is the letter that the completion settles on the right one?"""

import re
from string import ascii_uppercase
from typing import Any

from flash.config.reward_parts import AnswerPart
from flash.data.cells import as_text, is_empty, unpacked
from flash.environments.scorer import Check
from flash.environments.scores import CannotScore

_DRESS = r"(?:[\s*_$(\[{\"']|\\text(?:bf)?\{){0,12}"
_CLOSE = r"[*_$)\]}\"']{0,6}"
_END = r"[ \t]*(?:\n|$|</answer>)"
# Before a word, A and I are words themselves. So is a small letter that does not end the line.
_CAPITAL = r"(?![AI] +(?!because|since|is\b)[a-z]|I['\u2019])[A-Z](?![^\W_])"
_LETTER = rf"(?P<letter>{_CAPITAL}|[a-z](?={_CLOSE}\.?{_END}))"
_ANSWER_IS = rf"(?i:\banswer[*_ ]{{0,4}}(?:is\b:?|:)(?:{_DRESS}(?:option|choice)\b)?)"
_MARKED = re.compile(rf"(?:{_ANSWER_IS}|\\boxed\{{|<answer>){_DRESS}{_LETTER}")
_LABELLED = re.compile(rf"(?m)^{_DRESS}{_LETTER}(?={_CLOSE}(?:[).:](?!\w)|{_END}))")
_ANOTHER = re.compile(rf"{_CLOSE} ?(?:[,/&]|or\b|and\b){_DRESS}{_LETTER}")


def load(part: AnswerPart, key: str) -> Check:
    return Check(_is_right, part.column, optional=("choices", "options"))


def chosen_letter(text: str) -> str | None:
    """The last letter marked as the answer; else the only one that labels a line."""
    found = list(_MARKED.finditer(text))[-1:] or list(_LABELLED.finditer(text))
    letters = {match["letter"].upper() for match in found}
    if len(letters) != 1 or _ANOTHER.match(text, found[-1].end()):
        return None
    return letters.pop()


def _is_right(completion: str, answer: Any, choices: Any, options: Any) -> bool | None:
    if is_empty(answer):
        return None
    return _right_letter(answer, unpacked(choices or options)) == chosen_letter(completion)


def _right_letter(answer: Any, choices: Any) -> str:
    text = as_text(answer).strip()
    if letter := re.fullmatch(r"\(?([A-Za-z])[).]?", text):
        return letter[1].upper()
    labels = choices.get("label") if isinstance(choices, dict) else choices
    texts = [as_text(each).strip() for each in labels] if isinstance(labels, list) else []
    index = int(text) if re.fullmatch(r"[0-9]{1,2}", text) else None
    if isinstance(answer, str) and text in texts:
        index = texts.index(text)
    if index is None or index >= min(len(texts) or 26, 26):
        raise CannotScore(
            f"The row's answer is {answer!r:.80}. For multiple_choice it should be a letter, a "
            "position counted from 0, or one of the row's 'choices'."
        )
    return ascii_uppercase[index]
