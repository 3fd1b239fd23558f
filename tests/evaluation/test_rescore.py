import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flash as api
from flash.environments.scores import Score
from flash.evaluation.rescoring.changes import Changes
from flash.models.tokenizer import load_chat
from flash.rollouts.collectors import open_collector, open_pools
from flash.rollouts.feed import RolloutFeed
from flash.runs.jsonl import Follower
from tests import test_released_run, tiny
from tests.conftest import LETTERS_REWARD
from tests.rollouts.scripts import Scripted, call

old_run = test_released_run.run

# Each part is a checksum of all that it was given.
WITNESSES = """
from zlib import crc32
def native(images, **given):
    return crc32(repr([[i.tobytes() for i in images], given["messages"], given["answer"]]).encode())
def trl(completions, completion_ids, trainer_state, log_metric, log_extra, image=0, **given):
    state = trainer_state.global_step, trainer_state.max_steps
    return [crc32(repr([n, completions, state, given]).encode()) for n in range(len(completions))]
def verl(solution_str, extra_info):
    return crc32(repr([solution_str, extra_info]).encode())
def look(text: str) -> str:
    return text * 2
"""
PARTS = "environment=[witnesses.py:native, witnesses.py:trl, witnesses.py:verl]"


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    monkeypatch.setattr("flash.evaluation.rescoring.rescore.usable_cpus", lambda: 1)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_rows(path, edit):
    tiny.write_rows(path, edit(list(map(json.loads, path.read_text().splitlines()))))


def test_an_unchanged_reward_shows_no_change_and_needs_no_model(old_run, project):
    (project / "model").unlink()
    before = contents(old_run.path)
    script = "import sys; sys.modules.update(torch=None, transformers=None); import flash.__main__"
    command = [sys.executable, "-c", script, "runs", "rescore", "run"]

    result = subprocess.run(command, capture_output=True, text=True)

    assert "96 completions of steps 0 to 4" in result.stdout, result.stderr
    assert "No change" in result.stdout and "warning" not in result.stderr
    assert contents(old_run.path) == before


def test_an_edited_reward_shows_what_moved(old_run, project, flash):
    (project / "environment.py").write_text("""
def reward(completion, answer):
    assert answer != "22", "mine"
    return {"score": -len(completion), "one": 1, "said": "[red]so"}
""")
    samples = [s for s in Follower(old_run.samples_file).read() if s["split"] == "train"]
    samples = [sample for sample in samples if sample["step"] <= 2]
    lengths = [len(s["completion"]) for s in samples if not s["prompt"].endswith(" 22")]

    result = api.Run("run").rescore(steps=range(3), split="train", quiet=True)
    shown = flash("runs", "rescore", "run", "--steps", "1-2", "--split", "train").out

    assert (result.completions, result.changed, result.after.errors) == (32, 32, 4)
    assert result.before.mean == pytest.approx(sum(s["reward"] for s in samples) / 32)
    assert result.after.mean == pytest.approx(-sum(lengths) / 28)
    assert (list(result.before.parts), result.after.parts) == (["length"], {"one": 1})
    gaps = [m["before"]["reward"] - m["after"]["reward"] for m in result.moved[:28]]
    assert gaps == sorted(gaps, reverse=True)
    [failed] = [group for group in result.changed_groups if group["after"] == [None] * 4]
    assert failed["change"] == "now flat" and failed["row"].endswith("train.jsonl:23")
    for words in ("changed for 32 of 32", "ranked differently", "said: [red]so", "Error: mine"):
        assert words in shown


@pytest.mark.parametrize("with_tools", [False, True], ids=["images", "episodes"])
def test_the_reward_gets_what_training_gave(project, make_job, flash, with_tools):
    (project / "witnesses.py").write_text(WITNESSES)
    settings = [PARTS, "output=run", "rollout.max_completion_tokens=200", "rollout.group_size=2"]
    settings += ["data.system_prompt=Be brief.", "data.eval=null", "data.eval_fraction=0.25"]
    settings += ["rollout.prompts_per_step=3", "engine.agent_loop_workers=1"]
    rows = [{"prompt": f"Say {n}", "answer": {"n": [n]}} for n in range(4)]
    scripts = [[f"said {n}"] for n in range(4)]
    if with_tools:
        settings.append("tools.functions=witnesses.py:look")
        scripts = [[call("look", text=str(n)), "so"] for n in range(4)]
    else:
        settings.append(f"model={tiny.save_vision_model(project / 'vision')}")
        (project / "0.png").write_bytes(tiny.picture(0))
        inline = [
            f"data:image/png;base64,{base64.b64encode(tiny.picture(n)).decode()}" for n in (1, 2, 3)
        ]
        rows = [row | {"image": image} for row, image in zip(rows, ["0.png", *inline], strict=True)]
    tiny.write_rows(project / "train.jsonl", [{**rows[0], "prompt": "x" * 900}, *rows])
    job = make_job(*settings)
    store_samples(job, scripts)
    job.run.write_json("run.json", job.run.written_record() | {"steps": 99})  # As a resume does.
    edit_rows(project / "train.jsonl", lambda rows: [*rows[::-1], {**rows[1], "answer": "new"}])

    result = flash("runs", "rescore", "run", "--json").json

    assert (result["completions"], result["changed"], result["changed_parts"]) == (13, 0, 0)
    assert result["before"] == result["after"] and result["after"]["errors"] == 0
    assert not result["warnings"] and len(result["after"]["parts"]) == 3

    edit_rows(project / "train.jsonl", lambda rows: [row | {"answer": 0} for row in rows])
    refused = flash("runs", "rescore", "run")
    assert refused.code == 2 and "no longer has the row that was" in refused.err


def store_samples(job, scripts):
    """What two steps and an evaluation leave in the run."""
    from flash.config.documents import dump_yaml
    from flash.launch.records import config_values, first_record, job_record
    from flash.runs.events import Events
    from flash.training.guards import Guards

    shutil.rmtree(job.run.path)
    with job.run.create(first_record("grpo", job_record(job))):
        job.run.write_text("config.yaml", dump_yaml(config_values(job.config)))
    chat = load_chat(job.model_folder, job.config)
    with open_pools(job) as pools, open_collector(job, Scripted(chat, *scripts), chat, pools) as c:
        feed = RolloutFeed(job, c, Guards(Events(job.run.events_file)))
        feed.for_step(1), feed.for_step(2), feed.held_out(2)


@pytest.mark.parametrize(
    ("source", "words", "said"),
    [
        ("import flash\nclass A(flash.Environment): pass", (), "environment.py:A: is an Envir"),
        (
            "def reward(completion_ids):\n"
            "  try: return [ids[0] for ids in completion_ids]\n"
            "  except Exception: return [0] * len(completion_ids)",
            (),
            "a run stores no token ids",
        ),
        ("def reward(anwser): pass", (), "Did you mean 'answer'?"),
        (LETTERS_REWARD, ("--steps", "9-"), "no such completions. It has trained 4 steps."),
        (LETTERS_REWARD, ("--steps", "last"), "a step or a range"),
        (LETTERS_REWARD, ("lora.rank=2",), "lora.rank has no effect"),
    ],
    ids=["state", "ids", "column", "late", "steps", "key"],
)
def test_what_cannot_be_scored_again_is_refused(old_run, project, flash, source, words, said):
    (project / "environment.py").write_text(source)
    result = flash("runs", "rescore", "run", *words)
    assert result.code == 2 and said in result.err


def test_an_older_runs_data_may_move_but_not_change(old_run, project, flash):
    copy = shutil.copy(project / "train.jsonl", project / "copy.jsonl")
    edit_rows(project / "train.jsonl", lambda rows: [*rows[:-1], rows[-1] | {"answer": "other"}])

    refused = flash("runs", "rescore", "run")
    moved = flash("runs", "rescore", "run/step-2", f"data.train={copy}", "--json").json

    assert refused.code == 2 and "train.jsonl) has changed since the run read it" in refused.err
    assert (moved["steps"], moved["completions"], moved["changed"]) == ([2, 2], 16, 0)


def test_a_stored_prompt_counts_if_the_rows_are_proven_and_else_must_match(old_run, project, flash):
    Path("environment.py").write_text("def reward(prompt): return prompt.startswith('Now ')")
    old_run.samples_file.write_bytes(old_run.samples_file.read_bytes().replace(b'"Say', b'"Now'))
    assert flash("runs", "rescore", "run", "--json").json["after"]["mean"] == 1

    (old_run.path / "inputs.json").unlink()
    refused = flash("runs", "rescore", "run")
    assert refused.code == 2 and "does not give the prompt of step 0, 'Now " in refused.err


def test_a_moved_project_is_scored_with_the_users_files_as_they_are_now(project, finished):
    moved = api.Run(shutil.copytree(finished.path, project / "letters"))
    assert moved.rescore(quiet=True).changed == 0
    (project / "environment.py").write_text("from helper import reward")
    means = []
    for value in (2, 3):  # To Python's own cache of bytecode, these two files are the same.
        (project / "helper.py").write_text(f"def reward(): return {value}")
        os.utime(project / "helper.py", (1e9, 1e9))
        means.append(moved.rescore(steps=1, quiet=True).after.mean)
    assert means == [2, 3]


def test_only_what_an_older_run_stored_is_given(old_run, project, flash):
    Path("other.py").write_text("""
def reward(completion_ids, trainer_state):
    return [len(ids) / trainer_state.max_steps for ids in completion_ids]
""")
    record, lines = old_run.written_record(), Follower(old_run.samples_file).read()
    record["attempts"].append(record["attempts"][0] | {"from_step": 2})
    old_run.write_json("run.json", record)
    third = [line for line in lines if line["step"] == 3]
    third[0]["completion"] += "[redacted]"
    third[4] |= {"ended": "error", "error": "It broke.", "reward": None}
    tiny.write_rows(old_run.samples_file, lines)

    refused = flash("runs", "rescore", "run", "environment=other.py")
    result = flash("runs", "rescore", "run", "environment=other.py", "--step", 3, "--json").json

    assert refused.code == 2 and "trainer_state.max_steps" in refused.err
    assert (result["left_out"], result["after"]["first_error"]) == (4, "It broke.")
    assert result["after"]["mean"] == pytest.approx(sum(s["tokens"] for s in third[5:]) / 11 / 4)


@given(st.lists(st.tuples(*[st.none() | st.integers(0, 2)] * 2), min_size=1, max_size=5))
def test_a_group_is_listed_when_some_pair_compares_differently(pairs):
    def order(rewards):
        signs = [None if None in (a, b) else (a > b) - (a < b) for a in rewards for b in rewards]
        return signs if 1 in signs else "flat"

    before, after = zip(*pairs, strict=True)
    blank = {"parts": {}, "error": None, "prompt": "", "completion": ""}
    changes = Changes()
    changes.add([blank | {"reward": reward} for reward in before], list(map(Score, after)))

    listed = [group["change"] for group in changes.as_json()["changed_groups"]]
    assert bool(listed) == (order(before) != order(after))
    assert ("now flat" in listed) == (order(before) != order(after) == "flat")
    assert ("no longer flat" in listed) == (order(after) != order(before) == "flat")
