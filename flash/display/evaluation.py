"""An evaluation's progress, and the warnings about its result."""

from flash.display.output import warn
from flash.display.progress import waiting
from flash.errors import count
from flash.evaluation.comparison import SIDES
from flash.evaluation.evaluate import evaluate
from flash.evaluation.request import Request
from flash.runs.jsonl import Record


def run_evaluation(request: Request) -> Record:
    with waiting("reading the model and the rows") as observe:
        result = evaluate(request, observe)
    for side in SIDES:
        own, name = result[side], side_name(result, side)
        if own["errors"]:
            failed = count(own["errors"], "completion")
            warn(f"The reward failed on {failed} of {name}. The first:\n{own['first_error']}")
        if own["unscored"]:
            warn(f"{count(own['unscored'], 'completion')} of {name} could not be scored.")
    if result["rows_left_out"]:
        warn(f"Left out {count(result['rows_left_out'], 'row')} without a score on both sides.")
    return result


def side_name(result: Record, side: str) -> str:
    return str(result["against"]) if side == "baseline" else "adapter"
