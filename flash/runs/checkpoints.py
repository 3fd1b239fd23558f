"""Writes, checks and prunes checkpoints.

The learning rate, the rows and the sampler's seed are functions of the config and the step, so the
step is all the schedule, data position and random state that a checkpoint needs.
"""

import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from safetensors import SafetensorError, safe_open

from flash.errors import InputError, RunError, first_line
from flash.models.adapter_spec import CONFIG_FILE, TEMPLATE_FILE, WEIGHTS_FILE
from flash.runs.directory import FORMAT, RunDirectory, atomic_folder, flush_to_disk
from flash.runs.setup import read_object

STATE_FILE = "state.json"
_FORMAT_1_FILES = ("adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors")


def save_checkpoint(
    run: RunDirectory, step: int, write: Callable[[Path], None], only_as_best: bool = False
) -> None:
    # After a power cut, the metrics must reach as far as the checkpoint does.
    flush_to_disk(path for path in (run.metrics_file, run.samples_file) if path.is_file())
    with atomic_folder(run.checkpoint(step)) as folder:
        write(folder)
        sums = {path.name: checksum(path) for path in sorted(folder.iterdir())}
        state = {"format": FORMAT, "step": step, "only_as_best": only_as_best, "crc32": sums}
        (folder / STATE_FILE).write_text(json.dumps(state) + "\n")


def prune(run: RunDirectory, keep: int, best: int | None) -> None:
    """Keeps the newest `keep` and the best, or with 0 all that were not saved only as the best."""
    steps = run.checkpoint_steps()
    states = {step: read_object(run, f"checkpoints/step-{step}/{STATE_FILE}") for step in steps}
    regular = [step for step in steps if not states[step].get("only_as_best")]
    for step in set(steps[:-1]) - {*regular[-keep:], best}:
        # Renamed first, so that a kill leaves no half of a checkpoint under its name.
        folder = run.checkpoint(step)
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.draft")), ignore_errors=True)


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    name = STATE_FILE
    try:
        state = json.loads((folder / name).read_bytes())
        if f"step-{state['step']}" != folder.name:
            return f"it holds step {state['step']}"
        for name, expected in state.get("crc32", {}).items():
            if checksum(folder / name) != expected:
                return f"{name} is not what was written"
        for name in () if "crc32" in state else _FORMAT_1_FILES:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            else:
                with safe_open(folder / name, "numpy"):
                    pass
    except FileNotFoundError:
        return f"{name} is missing"
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        return f"{name} cannot be read ({first_line(error)})"
    return None


def newest_intact(run: RunDirectory) -> tuple[int, dict[int, str]]:
    """The step to resume from, 0 if there is none, and what is wrong with each later one."""
    damaged: dict[int, str] = {}
    for step in reversed(run.checkpoint_steps()):
        if not (problem := damage(run.checkpoint(step))):
            return step, damaged
        damaged[step] = problem
    return 0, damaged


def set_aside(folder: Path, name: str) -> Path:
    """Renames what is in the way, since it may still be of use to someone."""
    names = (folder.with_name(name if n == 1 else f"{name}-{n}") for n in count(1))
    return folder.rename(next(path for path in names if not path.exists()))


def remove_drafts(folders: Iterable[Path]) -> None:
    for draft in (path for folder in folders for path in folder.glob(".*.draft")):
        shutil.rmtree(draft, ignore_errors=True)


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def publish_adapter(run: RunDirectory, step: int) -> None:
    if problem := damage(run.checkpoint(step)):
        raise RunError(f"Checkpoint step-{step} is damaged, so it is not the adapter: {problem}.")
    copy_adapter(run.checkpoint(step), run.adapter)


def copy_adapter(source: Path, target: Path) -> None:
    has_template = (source / TEMPLATE_FILE).is_file()
    with while_it_exists(source), atomic_folder(target) as folder:
        for name in (CONFIG_FILE, WEIGHTS_FILE, *[TEMPLATE_FILE] * has_template):
            shutil.copyfile(source / name, folder / name)


@contextmanager
def while_it_exists(adapter: Path) -> Iterator[None]:
    """Explains a failure to read an adapter that its run has removed meanwhile."""
    try:
        yield
    except (FileNotFoundError, InputError):
        if adapter.exists():
            raise
        raise InputError(
            f"{adapter} is gone: a run in progress prunes its older checkpoints, and a resume "
            "sets its adapter aside. Name a newer checkpoint. train.keep_checkpoints=0 keeps all."
        ) from None
