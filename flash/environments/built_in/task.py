"""`reasoning-gym:TASK`: the task's own scorer, on the answer that the completion gives."""

import sys
from copy import deepcopy
from typing import Any

from flash.config.reward_parts import TaskPart
from flash.data.tasks import open_task
from flash.environments.built_in.formulas import formulas_only
from flash.environments.scorer import Check

# How these scorers say that an answer has the wrong form. The others give it 0.
_MALFORMED: dict[str, tuple[type[Exception], ...]] = {
    "boxnet": (TypeError, AttributeError),
    "game_of_life": (KeyError,),
    "prime_factorization": (ValueError,),
}


def load(part: TaskPart, key: str) -> Check:
    dataset = open_task(part, size=1)
    modules = [module for name, module in sys.modules.items() if name.startswith("reasoning_gym.")]

    def score(completion: str, question: Any, answer: Any, metadata: Any) -> Any:
        entry = deepcopy({"question": question, "answer": answer, "metadata": metadata})
        try:
            with formulas_only(modules):
                return dataset.score_answer(final_answer(completion), entry)
        except _MALFORMED.get(part.task, ()):
            # If the row is at fault, its own answer raises too.
            dataset.score_answer(answer, entry)
            return 0.0

    return Check(score, "question", "answer", "metadata")


def final_answer(completion: str) -> str:
    """What the last pair of answer tags holds, or else the whole text."""
    _, opened, answer = completion.rpartition("</answer>")[0].rpartition("<answer>")
    return (answer if opened else completion).strip()
