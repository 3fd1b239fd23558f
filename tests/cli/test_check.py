from types import SimpleNamespace

import pytest

from flash.cli import check
from flash.config.load import LoadedConfig
from flash.config.origins import Origins
from flash.config.schema import RunConfig
from flash.data.chat import Chat
from tests.data import conftest as data_fixtures

base_tokenizer, tokenizer = data_fixtures.base_tokenizer, data_fixtures.tokenizer
prepare = data_fixtures.prepare


@pytest.fixture
def checked(prepare, tokenizer, monkeypatch, capsys):
    """What `flash check` prints, with no model to look at."""

    def run(algorithm, environment=None):
        data = prepare([{"question": "Sum?", "answer": "So\n#### 4"}, {}], algorithm)
        inputs = SimpleNamespace(chat=Chat(tokenizer), data=data, warnings=[], steps=1)
        monkeypatch.setattr("flash.launch.checks.read_inputs", lambda *_: inputs)
        config = RunConfig(model="none", data={"train": "none"}, environment=environment)
        check.check_inputs(LoadedConfig(algorithm, config, Origins(), {}), episodes=0)
        return capsys.readouterr().out

    return run


def test_the_mask_shows_without_colour(checked):
    out = checked("sft", "gsm8k")
    assert "Recognised question/answer, from question + answer." in out
    assert "Skipped 1 empty row in train." in out
    assert [line for line in out.splitlines() if " | " in line] == [
        r"          | <|im_start|>user\n",
        r"          | Sum?<|im_end|>\n",
        r"          | <|im_start|>assistant\n",
        r"  trained | So\n",
        r"  trained | #### 4<|im_end|>",
        r"          | \n",
    ]
    assert "reward" not in out


def test_distillation_tries_a_reward_only_if_there_is_one(checked):
    assert "reward" not in checked("opd")
    [line] = [line for line in checked("opd", "gsm8k").splitlines() if "its 'answer'" in line]
    assert line.endswith("1.000")
