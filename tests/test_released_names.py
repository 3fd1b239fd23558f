"""Programs written against a798868 import what they did."""

import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from flash._compat.table import MODULES

FIXTURES = Path(__file__).parent / "fixtures/a798868"
LINES = (FIXTURES / "names.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}
# Internal, and without a successor: each is a module, or module:name.
REMOVED = set((FIXTURES / "removed.txt").read_text().split())


def test_every_released_name_imports():
    missing, checked = [], 0
    for name in sorted(RELEASED.keys() - REMOVED - {"flash.__main__"}):
        try:
            module = import_module(name)
        except (ModuleNotFoundError, ValueError) as error:
            # Without the gpu extra, or off Linux.
            assert any(p in str(error) and not find_spec(p) for p in ("vllm", "triton")), name
            assert find_spec(MODULES.get(name, name))
            continue
        missing += [f"{name}:{one}" for one in RELEASED[name] if not hasattr(module, one)]
        checked += 1
    assert set(missing) <= REMOVED and checked > 0.9 * len(RELEASED)


def test_an_old_name_is_the_new_object():
    from flash.runs.pulse import Pulse

    from flash.runs.heartbeat import Heartbeat
    from flash.training import learner

    assert Pulse is Heartbeat and learner is import_module("flash.trainer.learner")
    with pytest.raises(ImportError):
        from flash.runs.pulse import Misspelt  # noqa: F401


def test_old_arguments_and_attributes_work(tmp_path):
    from flash.runs.pulse import Pulse
    from flash.training.rollouts import Roller

    from flash.runs.directory import RunDirectory

    run = RunDirectory(tmp_path)
    roller = Roller(sampler=None, chat=None, rewards=None, pulse=Pulse(run))
    assert roller.pulse is roller.heartbeat is not None and run.pulse_file == run.heartbeat_file


def test_an_old_import_works_as_a_programs_first():
    code = "from flash.workers.machine import usable_cpus; from flash.plan.facts import Machine"
    subprocess.run([sys.executable, "-c", code], check=True)
