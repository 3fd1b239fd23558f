"""The last word of `flash check`, and its exit code, for a model that says what it is told to."""

import pytest

from flash.hardware.requirements import Finding
from tests import tiny
from tests.rollouts.scripts import Scripted, call

ANY = "def reward(completion): return len(completion)"
VARIED = "from itertools import count\nn = count()\n"
TOOL = ("tools.functions=environment.py:look", "rollout.max_completion_tokens=200")


def raising(times):
    return f"""{VARIED}
def reward(completion):
    assert completion != "said" or next(n) >= {times}, "mine"
    return {{"score": next(m), "seen": "[red]it\\nReady: no"}}
m = count()
"""


@pytest.fixture
def check(flash, project, monkeypatch):
    def run(source, *words, turns=("said",)):
        def backend(_, chat):
            return Scripted(chat, *[turns] * 24)

        monkeypatch.setattr("flash.backends.embedded.backend.EmbeddedBackend", backend)
        (project / "environment.py").write_text(source)
        return flash("check", "grpo", *words)

    return run


def test_a_sound_reward_is_ready_and_its_notes_show_as_text(check):
    result = check(raising(0))
    assert result.code == 0 and result.out.endswith("\nReady: 2 steps to train.\n")
    assert "seen '[red]it\\nReady: no'" in result.out
    assert "  seen: [red]it\n    Ready: no" in result.out


@pytest.mark.parametrize(
    ("source", "words", "turns", "said"),
    [
        (raising(2), (), ["said"], "2 of 16 episodes failed"),
        ("def reward(completion): return 1 / len(completion)", (), ["said"], "on 2 of 6 comp"),
        ("def reward(completion): pass", (), ["said"], "None for 16 of 16"),
        (ANY, ("grpo.mask_truncated=true",), ["x" * 9], "64 of 64 episodes were cut off"),
        (f"{VARIED}def reward(): return next(n)\ndef look(): 1 / 0", TOOL, [call("look"), "so"],
         "16 of 16 tool calls failed.\nError: ZeroDivisionError"),
    ],
    ids=["episodes", "made-up", "unscored", "masked", "tools"],
)  # fmt: skip
def test_what_would_spoil_training_is_not_ready(check, source, words, turns, said):
    result = check(source, *words, turns=turns)
    assert result.code == 2 and "Not ready: " in result.err and said in result.err
    assert "\nReady" not in result.out and "enough to learn" not in result.out


@pytest.mark.parametrize(
    ("source", "turns", "said"),
    [
        (raising(1), ["said"], "1 of 16 episodes failed"),
        (ANY, ["said"], "No group's rewards differed."),
        (f"{VARIED}def reward(): return None if next(n) % 16 > 5 else next(m)\nm = count()",
         ["said"], "The reward gave None for 10 of 16"),
    ],
    ids=["episodes", "flat", "unscored"],
)  # fmt: skip
def test_what_may_spoil_it_is_named_in_the_verdict(check, source, turns, said):
    result = check(source, turns=turns)
    assert result.code == 0
    assert f"Ready, with 1 doubt: 2 steps to train.\n- {said}" in result.out


def test_being_cut_off_is_a_doubt_only_where_rewards_do_not_differ(check):
    varied, flat = (check(source, turns=["x" * 9]).out for source in (raising(0), ANY))
    assert "\n16 of 16 episodes were cut off" in varied and "\nReady: 2 steps" in varied
    assert "with 2 doubts: 2 steps to train.\n- 64 of 64 episodes were cut off" in flat


def test_the_data_and_the_machine_have_their_say(check, project, monkeypatch):
    rows = [{"prompt": f"{'x' * 600 * (n > 3)} {n}"} for n in range(9)]
    tiny.write_rows(project / "train.jsonl", rows)
    assert "- 5 of 9 rows are dropped." in check(ANY, "--episodes", 0).out

    found = [Finding("problem", "driver", "The driver is too old.")]
    monkeypatch.setattr("flash.launch.checks.machine_findings", lambda *_: found)
    result = check(ANY, "--episodes", 0)
    assert result.code == 2 and "Not ready: The driver is too old." in result.err
