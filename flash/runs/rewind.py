"""Takes a run directory back to a checkpoint, so that every later step is recorded once."""

from flash.runs import jsonl
from flash.runs.checkpoints import newest_intact, remove_drafts, set_aside
from flash.runs.code_versions import code_version, version_of
from flash.runs.directory import RunDirectory


def rewind(run: RunDirectory, step: int | None = None) -> tuple[int, list[str]]:
    """Goes back to `step`, or to the newest whole checkpoint. Returns that step, and warnings.

    It can be cut short and done again, and it needs no room on the disk.
    """
    newest, damaged = newest_intact(run)
    step, warnings = newest if step is None else step, []
    remove_drafts([run.path, run.checkpoint(0).parent])
    for later in reversed([n for n in run.checkpoint_steps() if n > step]):
        label = "damaged" if later in damaged else "abandoned"
        kept = set_aside(run.checkpoint(later), f"step-{later}.{label}")
        why = f"is damaged: {damaged[later]}" if later in damaged else f"comes after step {step}"
        warnings.append(f"Checkpoint step-{later} {why}. It is set aside as {kept.name}.")
    version = code_version(run)
    # From the very start, a run has nothing to keep of what other code scored.
    last = jsonl.cut_back(
        run.metrics_file,
        lambda line: line.get("step", 0) <= step and (step > 0 or version_of(line) == version),
    )
    # A step is saved before it is evaluated, so that evaluation may be unfinished.
    is_evaluated = last is not None and last.get("step") == step and "loss" not in last
    is_evaluated &= version_of(last or {}) == version  # New code evaluates it again.
    jsonl.cut_back(
        run.samples_file,
        lambda line: (line.get("step", 0), line.get("split") == "eval") <= (step, is_evaluated),
    )
    jsonl.cut_back(run.events_file, lambda _: True)
    return step, warnings
