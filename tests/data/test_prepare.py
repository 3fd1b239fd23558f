import pickle

import pytest

from flash.config.load import load_config
from flash.data.order import rows_for_step
from flash.errors import InputError
from tests import tiny

ROWS = [{"prompt": f"q{n}", "completion": f"a{n}"} for n in range(50)]
PROMPT_TOKENS = 20
"""Of a one-letter question in ChatML."""


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def lines(split):
    return [int(example.place.rpartition(":")[2]) for example in split.examples]


def test_long_and_unanswered_rows_are_cut_or_dropped_and_counted(prepare):
    rows = [
        pair("q", "a"),
        pair("q", "a" * 30),
        pair("q" * 30, "a"),
        pair("q", " "),
        {"prompt": "q"},
    ]
    data = prepare(rows, sections={"train": {"max_tokens": 30}})
    short, cut = data.train.examples
    assert short.trained == [(PROMPT_TOKENS, PROMPT_TOKENS + 2)]
    assert (len(cut.tokens), cut.trained) == (30, [(PROMPT_TOKENS, 30)])
    found = data.as_json()
    assert [found[key] for key in ("rows", "dropped", "truncated", "trained_tokens")] == [
        2,
        3,
        1,
        12,
    ]
    too_long, unanswered, truncated = data.warnings
    assert "train.jsonl:3). train.max_tokens=52 keeps" in too_long
    assert unanswered.startswith("Dropped 2 of 5 rows, which have no answer")
    assert truncated.startswith("Truncated 1 of 5 rows")


def test_no_trained_token_anywhere_is_a_refusal(prepare):
    with pytest.raises(InputError, match=r"Dropped 50 of 50 rows.*train.max_tokens=27"):
        prepare(ROWS, sections={"train": {"max_tokens": 8}})


def test_a_long_prompt_is_dropped_and_never_cut(prepare):
    rows = [pair("q", "a"), pair("qq", "a")]
    data = prepare(
        rows, "opd", sections={"rollout": {"max_prompt_tokens": 20, "prompts_per_step": 1}}
    )
    assert (lines(data.train), data.train.measures.dropped) == ([1], 1)
    assert "rollout.max_prompt_tokens=21 keeps them all" in data.warnings[0]


def test_text_far_past_the_limit_is_not_tokenised(prepare, monkeypatch):
    monkeypatch.setattr("flash.data.encoders.FEWEST_CHARACTERS", 0)
    data = prepare([pair("q", "a" * 9000)], sections={"train": {"max_tokens": 30}})
    assert [example.trained for example in data.train.examples] == [[(PROMPT_TOKENS, 30)]]
    assert "too long for any limit" in data.warnings[0]


def test_only_sampling_needs_a_full_step(prepare):
    sections = {"rollout": {"prompts_per_step": 4}}
    assert len(prepare(ROWS[:3], sections=sections).train.examples) == 3
    with pytest.raises(InputError, match="has 3 usable rows, but one step takes 4"):
        prepare(ROWS[:3], "grpo", sections=sections)


def test_duplicates_and_leaks_are_named(prepare, tmp_path):
    data = prepare([*ROWS[:3], ROWS[1], pair("q0", "other")], eval=[ROWS[9], pair("q2", "new")])
    duplicate, leak = (warning.replace(f"{tmp_path}/", "") for warning in data.warnings)
    assert "1 duplicate row (first: train.jsonl:4 repeats train.jsonl:2)" in duplicate
    assert "1 of 2 eval rows are also in train (first: test.jsonl:2 is train.jsonl:3)" in leak
    assert data.train.measures.rows == 5


def test_the_held_out_rows_depend_on_their_prompts_and_seed_alone(prepare):
    data = prepare(ROWS, eval_fraction=0.2)
    held = lines(data.eval)
    assert len(held) == data.eval.measures.rows == 10
    assert sorted(held + lines(data.train)) == list(range(1, 51))
    for split in data.splits:
        assert split.measures.trained_tokens == sum(e.trained_tokens for e in split.examples)
    other = {"train": {"seed": 5}}
    again = prepare(ROWS[::-1], "grpo", sections=other, eval_fraction=0.2, system_prompt="s")
    assert sorted(51 - line for line in lines(again.eval)) == held
    assert lines(prepare(ROWS, eval_fraction=0.2, eval_seed=1).eval) != held


def test_a_prompt_is_never_on_both_sides(prepare):
    rows = [pair(f"q{n % 2}", f"a{n}") for n in range(6)]
    for fraction in (0.01, 0.99):
        assert lines(prepare(rows, eval_fraction=fraction).eval) in ([1, 3, 5], [2, 4, 6])
    with pytest.raises(InputError, match="only one distinct prompt"):
        prepare(rows[::2], eval_fraction=0.5)


def test_each_file_of_a_pattern_has_its_own_format(prepare, tmp_path):
    tiny.write_rows(tmp_path / "part-1.jsonl", ROWS[:2])
    (tmp_path / "part-2.csv").write_text("question,answer\nq,a\n")
    found = prepare(tmp_path / "part-*").as_json()
    assert (found["rows"], found["format"]) == (3, "prompt/completion, question/answer")


def test_a_store_pickles_without_its_rows(prepare):
    store = prepare(ROWS * 10, "grpo").train.examples
    pickled = pickle.dumps(store)
    assert len(pickled) < 1000
    assert [example.row for example in pickle.loads(pickled).take([499, 1])] == [ROWS[49], ROWS[1]]


def test_a_partial_step_ends_each_epoch():
    steps = [rows_for_step(step, 5, 2, 0, keep_partial=True) for step in range(1, 7)]
    assert [len(rows) for rows in steps] == [2, 2, 1] * 2
    for epoch in (steps[:3], steps[3:]):
        assert sorted(row for rows in epoch for row in rows) == [0, 1, 2, 3, 4]
    assert len(rows_for_step(3, 5, 2, 0)) == 2


def test_the_config_resolves_patterns_and_refuses_two_kinds_of_eval(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").touch()

    def load(*words):
        return load_config("grpo", None, ["model=org/m", "environment=gsm8k", *words]).config

    assert load("data.train=*.csv").data.train == str(tmp_path / "*.csv")
    with pytest.raises(InputError, match="matches no file"):
        load("data.train=*.tsv")
    with pytest.raises(InputError, match="already names the held-out rows"):
        load("data.train=a.csv", "data.eval=a.csv", "data.eval_fraction=0.1")
