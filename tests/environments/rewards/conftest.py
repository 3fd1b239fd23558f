import json
import sys

import pytest

from flash.config.load import load_config
from flash.config.rules import reward_of
from flash.data.store import Example
from flash.environments.reward import Reward

ASKED = [{"role": "user", "content": "2+2?"}]


def example(**row):
    return Example("rows:1", {"prompt": "2+2?"} | row, ASKED, [])


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Loads a config with this `environment`, beside an env.py with this source."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "train.jsonl").touch()

    def load(environment, *assignments, source="", data=True):
        (tmp_path / "env.py").write_text(source)
        values = {"model": "org/name", "environment": environment}
        values |= {"data": {"train": "train.jsonl"}} if data else {}
        (tmp_path / "flash.json").write_text(json.dumps(values, indent=1))
        return load_config("grpo", tmp_path / "flash.json", assignments).config

    return load


@pytest.fixture
def reward(configure):
    return lambda *given, **named: Reward(reward_of("grpo", configure(*given, **named)))
