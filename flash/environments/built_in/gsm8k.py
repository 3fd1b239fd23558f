"""`gsm8k`: is the final number right?"""

from flash.config.reward_parts import AnswerPart
from flash.environments.built_in.base import Check
from flash.environments.gsm8k import reward


def load(part: AnswerPart, key: str) -> Check:
    return Check(reward, part.column)
