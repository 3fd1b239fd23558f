from functools import cache

import pytest

from flash.config.schema import RunConfig
from flash.data.prepare import prepare_data
from flash.models.tokenizer import load_chat
from tests import tiny

SIZES = [(16, 16), (16, 16), (32, 16), (24, 40)]


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    @cache
    def save(family="idefics3"):
        return tiny.save_vision_model(tmp_path_factory.mktemp("models") / family, family)

    return save


@pytest.fixture
def prepare(tmp_path, vision_model):
    """Prepares a file or a list of rows. Keywords are keys of `data`, or other sections."""

    def run(rows, algorithm="grpo", model=None, sections=None, **data):
        model = model or vision_model()
        source = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        values = {"data": data | {"train": str(source)}, "rollout": {"prompts_per_step": 1}}
        config = RunConfig.model_validate({"model": "m"} | values | (sections or {}))
        return prepare_data(config, load_chat(model, config), tmp_path, algorithm)

    return run


@pytest.fixture
def image_rows(project):
    """The project's data: equal prompts with other images, two images, and a row of text alone."""
    for number, size in enumerate(SIZES):
        (project / f"{number}.png").write_bytes(tiny.picture(number, size))
    rows = [
        {"prompt": "What?", "image": "0.png", "answer": "one"},
        {"prompt": "What?", "image": "1.png", "answer": "two"},
        {"prompt": "Is <image> like <image>?", "image": ["2.png", "3.png"], "answer": "no"},
        {"prompt": "What?", "answer": "nothing"},
    ]
    tiny.write_rows(project / "train.jsonl", rows)
    tiny.write_rows(project / "test.jsonl", [row | {"prompt": "Well?"} for row in rows])
    return rows
