import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from operator import attrgetter
from types import SimpleNamespace

import pytest

from flash.config.schema import RunConfig
from flash.data import cache_key
from flash.data.cache import prepare_or_reuse
from flash.data.chat import Chat
from flash.data.prepare import prepare_data
from flash.errors import InputError
from tests import tiny

ROWS = [{"prompt": f"Say {n % 9}", "answer": "so"} for n in range(10)]
ROWS += [{"prompt": "x" * 3000, "answer": "so"}]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_CACHE_DIR", str(tmp_path / "cache"))
    tiny.write_rows(tmp_path / "train.jsonl", ROWS)
    return tmp_path / "cache" / "data"


def config_of(folder, rollout=None, **data):
    data = {"train": str(folder / "train.jsonl"), "eval_fraction": 0.2} | data
    return RunConfig(model="m", data=data, rollout={"prompts_per_step": 1} | (rollout or {}))


@pytest.fixture
def prepared(cache, tmp_path, tokenizer):
    """All that was prepared, and whether it was reused."""

    def run(algorithm="grpo", own=tokenizer, **settings):
        scratch, batches = tmp_path / f"scratch-{random.getrandbits(64)}", []
        scratch.mkdir()
        config = config_of(tmp_path, **settings)
        data = prepare_or_reuse(config, Chat(own), scratch, algorithm, False, batches.append)
        whole = [(split.measures, list(split.examples)) for split in data.splits], data.warnings
        shutil.rmtree(scratch)
        return whole, not batches

    return run


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_hit_gives_the_same_examples_measures_and_warnings(prepared, tmp_path, algorithm):
    first, was_reused = prepared(algorithm)
    tiny.write_rows(tmp_path / "train.jsonl", ROWS)
    assert not was_reused and len(first[1]) == 2
    assert prepared(algorithm) == (first, True)


def test_whatever_decides_the_result_is_in_the_key(prepared, tmp_path, tokenizer, monkeypatch):
    def is_new(*arguments, **settings):
        return not prepared(*arguments, **settings)[1] and prepared(*arguments, **settings)[1]

    assert is_new() and is_new("sft") and is_new(system_prompt="Be brief.")
    assert is_new(rollout={"max_prompt_tokens": 99})
    assert prepared(rollout={"temperature": 0.5})[1]
    tiny.write_rows(tmp_path / "train.jsonl", ROWS[::-1])
    assert is_new()
    tokenizer.chat_template = "A" + tokenizer.chat_template
    assert is_new()
    tokenizer.add_tokens(["Say"])
    assert is_new()
    content = cache_key._content
    monkeypatch.setattr(cache_key, "_content", lambda p: content(p) + "!" * (p.name == "masks.py"))
    assert is_new()


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_preparation_reads_no_setting_outside_the_key(cache, tmp_path, tokenizer, algorithm):
    for data in ({}, {"eval": str(tmp_path / "train.jsonl"), "eval_fraction": None}):
        config, keyed = config_of(tmp_path, **data), SimpleNamespace()
        for key in cache_key.SETTINGS:
            section, _, name = key.rpartition(".")
            holder = vars(keyed).setdefault(section, SimpleNamespace()) if section else keyed
            setattr(holder, name, attrgetter(key)(config))
        assert prepare_data(keyed, Chat(tokenizer), tmp_path, algorithm).eval


def test_a_damaged_entry_is_made_again(prepared, cache):
    first, _ = prepared()
    [entry] = cache.iterdir()
    whole, chance = entry.read_bytes(), random.Random(0)
    for _ in range(20):
        at = chance.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        entry.write_bytes(chance.choice([whole[:at], flipped]))
        assert prepared()[0] == first
    assert prepared() == (first, True)


def test_commands_at_once_share_a_cache_of_bounded_size(prepared, cache, tokenizer, monkeypatch):
    expected = [prepared(eval_seed=seed)[0] for seed in range(4)]
    room = 2.5 * max(entry.stat().st_size for entry in cache.iterdir())
    monkeypatch.setenv("FLASH_CACHE_GB", str(room / 1e9))
    shutil.rmtree(cache)

    def command(seed):
        return prepared(own=deepcopy(tokenizer), eval_seed=seed)[0]

    seeds = [0, 0, 1, 1, 2, 3, 0, 1, 2, 2, 3, 3]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(command, seeds)) == [expected[seed] for seed in seeds]
    reuses = [prepared(eval_seed=seed)[1] for seed in (7, 8, 7, 9, 7, 8)]
    assert reuses == [False, False, True, False, True, False]
    assert sum(entry.stat().st_size for entry in cache.iterdir()) <= room


def test_nothing_is_kept_where_it_would_be_unsafe_or_unwanted(prepared, cache, monkeypatch):
    prepared(system_prompt="Use hf_" + "a" * 30)
    cache.chmod(0o777)
    prepared()
    cache.chmod(0o700)
    monkeypatch.setenv("FLASH_CACHE_GB", "0")
    prepared()
    assert not list(cache.iterdir())
    monkeypatch.setenv("FLASH_CACHE_GB", "lots")
    with pytest.raises(InputError, match="FLASH_CACHE_GB is 'lots'"):
        prepared()


def test_a_password_that_is_a_plain_word_does_not_turn_the_cache_off(prepared, secret):
    secret("POSTGRES_PASSWORD", "postgres")
    prompts = ["You know postgres."] * 2 + ["The password: postgres"] * 2
    assert [prepared(system_prompt=one)[1] for one in prompts] == [False, True, False, False]


def test_what_only_a_resume_accepts_serves_only_resumes(cache, tmp_path, tokenizer):
    tiny.write_rows(tmp_path / "train.jsonl", [*ROWS, {"prompt": "Empty?", "answer": "[]"}])
    tokenised = []
    for is_resumed in (True, True, False):
        batches, config = [], config_of(tmp_path)
        prepare_or_reuse(
            config, Chat(tokenizer), tmp_path, "sft", False, batches.append, is_resumed
        )
        tokenised.append(bool(batches))
    assert tokenised == [True, False, True]


def test_rows_edited_while_they_are_read_are_not_kept(cache, tmp_path, tokenizer):
    def edit(_):
        tiny.write_rows(tmp_path / "train.jsonl", ROWS[1:])

    prepare_or_reuse(config_of(tmp_path), Chat(tokenizer), tmp_path, "grpo", False, edit)
    assert not list(cache.iterdir())


@pytest.mark.usefixtures("backend_here")
def test_a_resume_tokenises_only_without_a_hit_and_shows_it(project, flash, cache, monkeypatch):
    monkeypatch.setattr("flash.display.observer.ROWS_FOR_EACH_LINE", 10)
    first = flash("train", "sft", "output=run", "train.steps=1", "data.eval=null")
    reused = flash("runs", "resume", "run", "train.steps=2")
    shutil.rmtree(cache)
    again = flash("runs", "resume", "run", "train.steps=3")

    assert (first.code, reused.code, again.code) == (0, 0, 0)
    assert ["tokenising: 11 rows" in one.out for one in (first, reused, again)] == [
        True,
        False,
        True,
    ]
