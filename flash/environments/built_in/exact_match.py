"""`exact_match`: is the completion the answer, white space aside?"""

import re
import unicodedata
from functools import partial
from typing import Any

from flash.config.reward_parts import ExactMatchPart
from flash.data.cells import as_text, is_empty
from flash.data.reasoning import whole_and_answer
from flash.environments.scorer import Check


def load(part: ExactMatchPart, key: str) -> Check:
    return Check(partial(_matches, part), part.column)


def _matches(part: ExactMatchPart, completion: str, answer: Any) -> bool | None:
    def plain(text: str) -> str:
        text = unicodedata.normalize("NFC", " ".join(text.split()))
        return text.casefold() if part.ignore_case else text

    listed = answer if isinstance(answer, list) else [answer]
    accepted = {plain(as_text(each)) for each in listed if not is_empty(each)}
    if not accepted:
        return None
    # Of the number 1.50, both that spelling and 1.5 are right.
    accepted |= {str(each) for each in listed if isinstance(each, float) and not is_empty(each)}
    return any(plain(_extracted(part, text)) in accepted for text in whole_and_answer(completion))


def _extracted(part: ExactMatchPart, text: str) -> str:
    if not part.extract:
        return text
    found = list(re.finditer(part.extract, text, re.DOTALL))
    return (found[-1][1 if found[-1].re.groups else 0] or "") if found else ""
