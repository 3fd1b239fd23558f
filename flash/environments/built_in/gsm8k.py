"""`gsm8k`: is the final number right?"""

from flash.config.reward_parts import AnswerPart
from flash.environments.gsm8k import reward
from flash.environments.scorer import Check


def load(part: AnswerPart, key: str) -> Check:
    return Check(reward, part.column)
