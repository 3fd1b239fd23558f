import pickle
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.config.documents import dump_yaml
from flash.config.load import load_config
from flash.config.paths import environment_file, reward_files
from flash.config.rules import reward_of, secret_variables
from flash.errors import InputError
from flash.launch.records import config_values

JUDGE = {"url": "http://127.0.0.1:1/v1", "model": "m", "rubric": "Be kind."}


def test_one_file_or_built_in_stays_a_string(configure, tmp_path):
    config = configure("env.py:mine")
    assert reward_of("grpo", config) == config.environment == f"{tmp_path / 'env.py'}:mine"
    assert environment_file(config) == (tmp_path / "env.py", "mine")
    for other in ("math", "reasoning-gym:chain_sum", ["env.py", "math"]):
        assert environment_file(configure(other)) is None
    for name in ("math", "[a] {b}.py"):
        (tmp_path / name).touch()
        assert configure("gsm8k", f"environment={name}").environment == str(tmp_path / name)


@pytest.mark.parametrize(
    "environment, assignments",
    [
        ({"math": 1, "regex": {"pattern": "[A-D]", "weight": 0.2}}, ""),
        (["math", {"use": "regex", "pattern": "[A-D]", "weight": 0.2}], ""),
        ("math", "environment.regex.pattern=[A-D] environment.regex.weight=0.2"),
        (None, "environment.math=1 environment.regex.pattern=[A-D] environment.regex.weight=.2"),
        ("env.py", "environment=[math,regex] environment.regex={pattern:\t'[A-D]',weight:\t0.2}"),
        (
            {"math": 3, "old": "env.py", "regex": {"pattern": "[A-D]", "weight": 0.2}},
            "environment.math.weight=1 environment.old=null",
        ),
    ],
)
def test_short_forms_and_the_command_line_mean_the_same(configure, environment, assignments):
    words = [word.replace("\t", " ") for word in assignments.split(" ") if word]
    assert config_values(configure(environment, *words))["environment"] == {
        "math": {"use": "math", "weight": 1, "column": "answer"},
        "regex": {"use": "regex", "weight": 0.2, "pattern": "[A-D]"},
    }


def test_a_saved_config_loads_to_the_same_reward(configure, tmp_path):
    (tmp_path / "shape.json").write_text("{}")
    (tmp_path / "run").mkdir()
    parts = {
        "mine": {"use": "env.py:f", "kwargs": {"n": "1e-4"}, "weight": 2},
        "file": {"use": "json_schema", "schema": "shape.json"},
        "inline": {"use": "json_schema", "schema": {"type": "object"}},
        "judge": JUDGE | {"api_key_env": "MARKER"},
        "task": {"use": "reasoning-gym:chain_sum", "rows": 5},
    }
    config = configure(parts, data=False)
    saved = tmp_path / "run" / "config.yaml"
    saved.write_text(dump_yaml(config_values(config)))
    assert load_config("grpo", saved).config == config
    spec = reward_of("grpo", config)
    assert pickle.loads(pickle.dumps(spec)) == spec and "mine, file" in str(spec)
    assert reward_files(config) == [tmp_path / "env.py", tmp_path / "shape.json"]
    assert secret_variables(config) == ["MARKER"]


def test_a_task_supplies_only_the_data_that_is_not_named(configure, tmp_path):
    task = "reasoning-gym:chain_sum"
    for word, held_out in (("data.split=a", task), ("data.eval_fraction=.1", None)):
        data = configure(task, word, data=False).data
        assert (data.train, data.eval) == (task, held_out)
    assert configure(task).data.train == str(tmp_path / "train.jsonl")
    with pytest.raises(InputError, match="scores another task"):
        configure(task, "data.train=reasoning-gym:countdown")


@pytest.mark.parametrize(
    "environment, message",
    [
        ("maths", "Did you mean 'math'?"),
        ("reasoning_gym:chain_sum", "Did you mean 'reasoning-gym:chain_sum'?"),
        ("regex", "'environment.regex.pattern' is missing"),
        ({"regex": {"pattern": "("}}, "json:5: 'environment.regex.pattern' should be a regular"),
        ({"math": {"wieght": 1}}, "unknown key 'environment.math.wieght'. Did you mean 'weight'?"),
        ({"form": {"pattern": "a"}}, "set 'use' to regex"),
        ({"math": True}, "'environment.math.weight' should be a number"),
        ({"math": 0}, "weight 0"),
        ({"env.py": 1}, "should name its parts"),
        ({"a": "evn.py"}, "Did you mean 'env.py'?"),
        (["math", "math"], "two parts called 'math'"),
        ([], "at least one part"),
        (3, "should be a file, a built-in"),
        (["reasoning-gym:a", "reasoning-gym:b"], "one reasoning-gym task"),
        ({"json_schema": {"schema": "none.json"}}, "does not exist"),
        ({"json_schema": {"schema": {}, "column": "a"}}, "Keep one"),
        ({"judge": JUDGE | {"url": "localhost"}}, "should start with http"),
        ({"judge": JUDGE | {"url": "http://me:hunter22@127.0.0.1"}}, "holds a secret"),
        ({"judge": JUDGE | {"api_key_env": "hunter22"}}, "not the key itself"),
    ],
)
def test_refusals(configure, environment, message):
    with pytest.raises(InputError) as refusal:
        configure(environment)
    assert message in str(refusal.value) and "hunter22" not in str(refusal.value)


WORDS = st.sampled_from(
    [
        *("use", "weight", "pattern", "schema", "kwargs", "", "\0", "a", "env.py"),
        *("math", "regex", "json_schema", "judge", "reasoning-gym:", "reasoning-gym:a"),
    ]
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(VALUES, st.lists(st.tuples(st.lists(WORDS, max_size=2), WORDS), max_size=1))
def test_any_value_is_refused_or_survives_saving(configure, tmp_path, value, assignments):
    words = [f"{'.'.join(['environment', *keys])}={text}" for keys, text in assignments]
    config = None
    with suppress(InputError):
        config = configure(value, *words)
    if config:
        (tmp_path / "saved.yaml").write_text(dump_yaml(config_values(config)))
        assert load_config("grpo", tmp_path / "saved.yaml").config == config
