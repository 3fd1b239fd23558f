"""What the other trainers' scripts share. It needs none of Flash's dependencies."""

import inspect
import json
import runpy
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any


def read_task() -> dict[str, Any]:
    return json.loads(Path(sys.argv[1]).read_bytes())


def report_step(task: dict[str, Any], line: dict[str, float]) -> None:
    with Path(task["steps_file"]).open("a") as file:
        file.write(json.dumps(line) + "\n")


def score(environment: str, completion: str, answer: str) -> float:
    reward = _load_reward(environment)
    takes_answer = "answer" in inspect.signature(reward).parameters
    result = reward(completion, answer) if takes_answer else reward(completion)
    return result["score"] if isinstance(result, dict) else result


@cache
def _load_reward(path: str) -> Callable[..., Any]:
    return runpy.run_path(path)["reward"]
