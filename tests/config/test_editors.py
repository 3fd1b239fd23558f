import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from flash.config.json_schema import json_schema
from flash.config.load import Draft
from flash.config.schema import KEYS
from flash.errors import InputError

ROOT = Path(__file__).parents[2]
VALIDATOR = Draft7Validator(json_schema())


def test_the_published_schema_is_what_the_command_prints(flash):
    published = json.loads((ROOT / "docs" / "config.schema.json").read_bytes())
    assert published == flash("schema").json, "make docs"
    Draft7Validator.check_schema(published)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: path.parent.name
)
def test_shipped_configs_fit_the_schema(path):
    VALIDATOR.validate(Draft.read(path).given)


@pytest.mark.parametrize(
    "value", [-1, 0, 0.5, 16, 10**6, 2**31, True, "wandb", "auto", "", [], ["wandb"], {}], ids=repr
)
def test_the_schema_agrees_with_the_loader_on_every_key(value):
    least = Draft.read(None).set({"model": "m", "data.train": "t", "lora": None}, "test")
    for key in [*KEYS, "train.stpes", "grpo", "extra"]:
        draft = least.set({key: value}, "test")
        try:
            is_loaded = bool(draft.parsed("grpo"))
        except InputError:
            is_loaded = False
        # The loader takes 0 for false and true for 1, which an editor need not encourage.
        if not (is_loaded and value in (0, 1)):
            assert VALIDATOR.is_valid(draft.given) == is_loaded, key


@pytest.mark.parametrize(
    "line, expected",
    [
        ("ex", "export"),
        ("train g", "grpo"),
        ("train grpo fl", ""),
        ("train grpo rollout.gr", "rollout.group_size= rollout.group_size=VALUE"),
        ("chat ki", "killed"),
        ("runs report killed fin", "finished"),
        ("eval killed/", "killed/step-2"),
        ("export killed --mer", "--merge"),
    ],
)
def test_bash_completes(tmp_path, line, expected):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "runs")
    program = tmp_path / "runs" / "flash"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m flash "$@"\n')
    program.chmod(0o755)
    script = f"""eval "$(_FLASH_COMPLETE=source_bash flash)"
    COMP_WORDS=(flash {line}); COMP_CWORD={len(line.split())}
    _flash_completion flash; echo "${{COMPREPLY[@]}}" """
    environment = os.environ | {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
    offered = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, env=environment)
    assert offered.decode().split() == expected.split()
