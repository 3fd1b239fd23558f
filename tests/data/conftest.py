import copy

import pytest

from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.data.prepare import prepare_data
from tests import tiny
from tests.data import templates


@pytest.fixture(scope="session")
def base_tokenizer(tmp_path_factory):
    """Its end token is also its padding."""
    tokenizer = tiny.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    tokenizer.add_tokens(templates.SPECIAL_TOKENS, special_tokens=True)
    return tokenizer


@pytest.fixture
def tokenizer(base_tokenizer):
    return copy.deepcopy(base_tokenizer)


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """Prepares a file or a list of rows. Keywords are keys of `data`, or other sections."""

    def source(name, rows):
        return str(tiny.write_rows(tmp_path / name, rows) if isinstance(rows, list) else rows)

    def run(rows, algorithm="sft", template=templates.CHATML, sections=None, **data):
        tokenizer.chat_template = template
        data["train"] = source("train.jsonl", rows)
        if "eval" in data:
            data["eval"] = source("test.jsonl", data["eval"])
        config = RunConfig.model_validate(
            {"model": "m", "data": data, "rollout": {"prompts_per_step": 1}} | (sections or {})
        )
        chat = Chat(tokenizer, config.data.chat_template_kwargs)
        return prepare_data(config, chat, tmp_path, algorithm)

    return run


@pytest.fixture
def trained(prepare, tokenizer):
    """The text of each trained range of the first example."""

    def run(rows, template=templates.CHATML, **options):
        [example] = prepare(rows, template=template, **options).train.examples.take([0])
        return [tokenizer.decode(s.tokens[a:b]) for s in example.sequences for a, b in s.trained]

    return run
