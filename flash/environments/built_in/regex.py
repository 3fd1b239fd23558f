"""`regex`: does the pattern occur in the completion?"""

import re

from flash.config.reward_parts import RegexPart
from flash.environments.scorer import Check


def load(part: RegexPart, key: str) -> Check:
    pattern = re.compile(part.pattern, re.DOTALL)
    return Check(lambda completion: pattern.search(completion) is not None)
