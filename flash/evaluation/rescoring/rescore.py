"""Gives each stored group to the reward as training did."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from flash.environments.pool import RewardPool
from flash.environments.scores import Completion, Progress, Score
from flash.environments.unstored import REFUSALS, StoredProgress, UnstoredIds
from flash.errors import InputError, count
from flash.evaluation.rescoring.changes import Changes, stored_score
from flash.evaluation.rescoring.request import Request
from flash.evaluation.rescoring.rows import StoredRows
from flash.hardware.machine import usable_cpus
from flash.launch.snapshots import staged
from flash.redact import MARK
from flash.runs.jsonl import Record
from flash.runs.setup import read_plan


def rescore(request: Request, observe: Callable[[Record], None]) -> Record:
    # Counted first, since a run in progress goes on writing.
    batches, firsts = 0, []
    for batch in request.batches():
        batches += 1
        firsts += [_naming_its_row(group[0]) for group in batch]
    if not batches:
        raise InputError(
            f"{request.run.path.name} has no such completions. It has trained "
            f"{count(request.summary['step'], 'step')}."
        )
    with TemporaryDirectory(prefix="flash-") as scratch, _pool(request, Path(scratch)) as pool:
        rows, changes, left_out = StoredRows(request, firsts, Path(scratch)), Changes(), 0
        pool.check_columns(rows.measures.columns)
        remaining = len(firsts)
        for number, batch in enumerate(islice(request.batches(), batches)):
            observe({"event": "phase", "message": f"scoring: {number:,} of {batches:,} batches"})
            groups, remaining = batch[:remaining], remaining - len(batch)
            intact = [group for group in groups if not any(map(_was_redacted, group))]
            left_out += sum(map(len, groups)) - sum(map(len, intact))
            pool.progress = _progress(request, batch[0][0])
            for group, scores in zip(intact, _score(pool, rows, intact), strict=True):
                changes.add(group, scores)
    warnings = rows.warnings + bool(left_out) * [
        f"Left out {count(left_out, 'completion')}, in groups from which a secret was redacted."
    ]
    first, last = firsts[0]["step"], firsts[-1]["step"]
    warnings += [
        f"The run's own code changed after step {step}, so 'before' may mix two rewards. "
        f"--steps {step + 1}- takes the later one."
        for step in request.summary["code_changes"]
        if first <= step < last
    ]
    for warning in warnings:
        observe({"event": "warning", "message": warning})
    return {
        "run": request.run.path.name,
        "environment": request.config.model_dump(mode="json")["environment"],
        "steps": [first, last],
        "split": request.split,
        "left_out": left_out,
        "warnings": warnings,
    } | changes.as_json()


def _score(pool: RewardPool, rows: StoredRows, groups: list[list[Record]]) -> list[list[Score]]:
    pending = []
    for group in groups:
        example = rows.example(group[0])
        played = [_completion(sample) for sample in group if _reached_the_reward(sample)]
        calls = [played] if pool.wants_groups else [[completion] for completion in played]
        pending += [pool.submit_group(example, completions) for completions in calls]
    fresh = [score for call in pending for score in call.result()]
    if refusal := next((s.error for s in fresh if s.error in REFUSALS.values()), None):
        raise InputError(refusal)
    scores = iter(fresh)
    return [
        [next(scores) if _reached_the_reward(sample) else stored_score(sample) for sample in group]
        for group in groups
    ]


def _completion(sample: Record) -> Completion:
    turns = sample.get("turns", [])
    # An episode's ids include its replies, which `tokens` does not count.
    ids = UnstoredIds(sample["tokens"] if len(turns) < 2 else None)
    return Completion(sample["completion"], turns, cast(list[int], ids))


def _reached_the_reward(sample: Record) -> bool:
    """An episode that failed keeps its error. If it failed at its start, it has no turns."""
    return sample.get("ended") != "error" and not (sample["error"] and not sample["tokens"])


def _was_redacted(sample: Record) -> bool:
    if "row_checksum" in sample:
        return "redacted" in sample
    # An earlier release did not say, so a model's own '[redacted]' counts too.
    return MARK in sample["completion"] or MARK in str(sample.get("turns"))


def _progress(request: Request, sample: Record) -> Progress:
    is_training, summary = sample["split"] == "train", request.summary
    is_ahead = is_training and request.stored_config.get("rollout.run_ahead")
    # A resume may have changed the number of steps, which earlier releases did not store.
    resumed = summary.get("attempts", [])[1:]
    is_current = not resumed or sample["step"] > resumed[-1].get("from_step", summary["step"])
    progress = StoredProgress(
        global_step=None if is_ahead else sample["step"] - is_training,
        max_steps=sample.get("max_steps", summary["steps"] if is_current else None),
    )
    return cast(Progress, progress)


def _naming_its_row(sample: Record) -> Record:
    return {key: sample.get(key) for key in ("step", "split", "row", "row_checksum")}


def _pool(request: Request, scratch: Path) -> RewardPool:
    """It runs a copy of the user's files, so an edit meanwhile cannot mix two rewards."""
    # No more workers than training had, for the sake of any service that the reward calls.
    setting = read_plan(request.run).get("settings", {}).get("agent_loop_workers", {})
    workers = max(1, min(usable_cpus(), int(setting.get("value") or 1)))
    snapshot = staged(request.loaded, scratch).origins.snapshot
    timeout = request.config.reward.timeout_seconds
    return RewardPool(request.reward, workers, timeout, snapshot=snapshot)
