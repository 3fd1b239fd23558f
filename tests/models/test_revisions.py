"""A run keeps to the commit of a Hub model, while the model's branch moves on."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import constants

import flash as api
from flash.config.load import Draft, load_config
from flash.errors import InputError, RunError
from flash.launch.base_model import read_base
from flash.launch.planning import make_job, plan_run
from flash.launch.trained import SERVING_KEYS, find_trained
from flash.models.files import fetch_weights, locate_model
from flash.supervision.supervisor import Attempt
from tests import tiny
from tests.finished_run import adapted
from tests.hub import serving_hub

pytestmark = pytest.mark.usefixtures("children_here")
NAME, WEIGHTS = "team/tiny", "model.safetensors"
SFT = {"model": NAME, "environment": None, "train.batch_size": 4, "train.schedule": "constant"}


@pytest.fixture(scope="session")
def newer_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "newer", seed=1)


@pytest.fixture
def hub(project, tiny_model, monkeypatch):
    with serving_hub(monkeypatch, project / "cache") as hub:
        hub.first = hub.push(NAME, tiny_model, "main", "1.10")
        yield hub


@pytest.fixture
def moved(hub, newer_model):
    """A run on the first commit, after which main moved and the cache was lost."""
    run = train("pinned")
    hub.second = hub.push(NAME, newer_model)
    shutil.rmtree("cache")
    return run


def train(name, **values):
    return api.train("sft", None, SFT | {"output": f"runs/{name}", **values}, quiet=True)


def adapter_base(folder):
    saved = json.loads(Path(folder, "adapter_config.json").read_bytes())
    return saved["base_model_name_or_path"], saved["revision"]


def weights(folder):
    return (folder / WEIGHTS).read_bytes()


def test_a_run_records_the_commit_and_resumes_on_it(moved, hub, flash):
    assert moved.summary["revision"] == moved.config["revision"] == hub.first
    assert hub.first in flash("runs", "show").out
    again = api.train("sft", moved.path / "config.yaml", {"output": "again"}, quiet=True)
    assert [line["loss"] for line in again.metrics()] == [line["loss"] for line in moved.metrics()]

    for words in (["revision=main"], ["revision=null"], [f"revision={hub.second}"]):
        result = flash("runs", "resume", "pinned", "train.steps=3", *words)
        assert result.code == 2 and hub.first in result.err and hub.second in result.err
    assert (hub.second, WEIGHTS) not in hub.downloads

    assert flash("runs", "resume", "pinned", "train.steps=3").code == 0
    assert flash("runs", "resume", "pinned", "train.steps=4", "revision=1.10").code == 0
    assert (moved.summary["step"], moved.summary["revision"]) == (4, hub.first)
    assert adapter_base(moved.adapter) == (NAME, moved.config["revision"]) == (NAME, hub.first)


def test_eval_serve_and_export_use_the_commit(moved, hub, flash, tiny_model, tmp_path):
    before = moved.metrics("eval")[0]["eval_loss"]
    result = flash("eval", "--json")
    assert result.json["baseline"]["mean"] == pytest.approx(before, abs=0.02)
    assert "trained on" not in result.err
    base = read_base(find_trained("pinned"), tmp_path)
    assert weights(base.folder) == weights(tiny_model) and not base.warnings

    assert flash("export", "--to", "out", "--json").json["revision"] == hub.first
    assert adapter_base("out") == (NAME, hub.first)
    card = Path("out/README.md").read_text()
    assert yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.S)[1])["revision"] == hub.first
    assert not [commit for commit, _ in hub.downloads if commit == hub.second]

    snippet = re.search(r"```python\n(.*?)\ntokenizer", card, re.S)[1]
    exec(snippet.replace('"."', '"out"'), names := {})
    tokens = torch.arange(8)[None]
    expected = adapted(tiny_model, moved.adapter)(tokens).logits
    torch.testing.assert_close(names["model"](tokens).logits, expected)


def test_another_commit_is_used_only_when_asked_for_and_with_a_warning(moved, hub, flash, tmp_path):
    advice = f"set revision={hub.first}"
    base = read_base(find_trained("pinned").changed({"revision": "main"}, SERVING_KEYS), tmp_path)
    assert base.adapter.base_revision == hub.second and advice in base.warnings[0]

    later = train("later", **{"lora.init_from": moved})
    assert adapter_base(later.adapter) == (NAME, hub.second)
    assert any(advice in warning for warning in later.summary["warnings"])
    plan = api.plan("sft", None, SFT | {"lora.init_from": moved, "revision": "1.10"})
    assert not any("commit" in warning for warning in plan.warnings)
    assert "different weights" in flash("eval", "later", "--against", "pinned").err


def test_the_commit_stays_behind_when_the_model_is_replaced(moved, hub, flash, tiny_model):
    copy = hub.push("team/copy", tiny_model)
    assert flash("export", "--to", "hub", "model=team/copy").code == 0
    assert adapter_base("hub") == ("team/copy", copy)
    assert flash("export", "--to", "folder", f"model={tiny_model}").code == 0
    assert adapter_base("folder") == (str(tiny_model), None)
    assert flash("eval", f"model={tiny_model}").code == 0
    result = flash("export", "--to", "both", f"model={tiny_model}", "revision=main")
    assert result.code == 2 and "is a folder. Remove revision" in result.err

    assert moved.resume({"train.steps": 3, "model": "team/copy"}).summary["revision"] == copy
    assert moved.resume({"train.steps": 4, "model": tiny_model}).summary["revision"] is None


def test_a_run_that_recorded_no_commit_resumes_where_the_weights_agree(moved, hub, flash):
    (moved.path / "config.yaml").write_text(
        re.sub(r" *revision: .*\n", "", (moved.path / "config.yaml").read_text())
    )
    for file in (moved.path / "run.json", moved.path / "inputs.json"):
        file.write_text(re.sub(r'"[a-z_.]*revision": .*,', "", file.read_text()))
    assert flash("runs", "show").code == 0
    assert "revision to its commit" in flash("runs", "resume", "pinned", "train.steps=3").err
    assert moved.resume({"train.steps": 3, "revision": "1.10"}).summary["revision"] == hub.first


def test_a_retry_with_a_new_plan_keeps_the_commit(hub, monkeypatch):
    supervise, failures = Attempt.supervise, [RunError("Out of memory.", "out_of_memory")]

    def fail_once(attempt, launch):
        if failures:
            raise failures.pop()
        supervise(attempt, launch)

    monkeypatch.setattr(Attempt, "supervise", fail_once)
    run = train("retried", revision="main", **{"supervisor.retry_seconds": 0})
    assert run.summary["attempts"][1]["changes"] and run.config["revision"] == hub.first


def test_branches_that_move_before_the_weights_download_change_nothing(
    hub, tiny_model, newer_model, tmp_path
):
    taught_by = hub.push("team/teacher", newer_model, "refs/pr/1")
    words = [f"model={NAME}", "teacher.model=team/teacher", "teacher.revision=refs/pr/1"]
    planned = plan_run(load_config("opd", None, words), tmp_path, will_train=False)
    hub.push(NAME, newer_model)
    hub.push("team/teacher", tiny_model, "refs/pr/1")
    job = make_job(planned, tmp_path)
    assert (job.config.revision, job.config.teacher.revision) == (hub.first, taught_by)
    assert weights(job.model_folder) == weights(tiny_model)
    assert weights(job.teacher.folder) == weights(newer_model)


def test_a_teacher_is_pinned_as_the_model_is(hub, flash, tiny_model, newer_model):
    first = hub.push("team/teacher", newer_model)
    values = {"teacher.model": "team/teacher", "environment": None, "train.steps": 1}
    run = api.train("opd", None, values | {"eval.max_rows": 1}, quiet=True)
    hub.push("team/teacher", tiny_model)
    words = ("runs", "resume", run.path, "train.steps=2")
    assert "teacher.revision is main, at commit" in flash(*words, "teacher.revision=main").err
    assert flash(*words).code == 0
    assert run.summary["teacher_revision"] == run.config["teacher.revision"] == first

    endpoint = ["teacher.url=http://127.0.0.1:9", "teacher.model=served", "teacher.revision=1.10"]
    loaded = load_config("opd", None, [*endpoint, f"teacher.tokenizer={NAME}"])
    inputs = plan_run(loaded, run.path.parent, will_train=False).inputs
    assert inputs.pinned(loaded.config).teacher.revision == hub.first


@pytest.mark.parametrize("is_told", [True, False], ids=["offline mode", "no network"])
def test_a_cached_commit_needs_no_hub(hub, tiny_model, monkeypatch, is_told):
    fetch_weights(NAME)
    # As transformers leaves the cache, with no listing of the commit's files.
    shutil.rmtree("cache/models--team--tiny/trees", ignore_errors=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_told)
    hub.shutdown()
    hub.server_close()
    assert locate_model(NAME).name == hub.first
    assert weights(fetch_weights(NAME, hub.first)) == weights(tiny_model)
    with pytest.raises(InputError, match="did not download from the Hub at revision 'v2'"):
        locate_model(NAME, revision="v2")


@pytest.mark.parametrize(
    "words, message",
    [
        (
            [f"model={NAME}", "revision=v9"],
            f"command line: The model '{NAME}' has no revision 'v9'",
        ),
        ([f"model={NAME}", f"revision={'a' * 40}"], f"has no revision '{'a' * 40}'"),
        (["teacher.revision=v9"], f"command line: The model '{NAME}' has no revision 'v9'"),
        (["revision=main"], "is a folder. Remove revision"),
        (["teacher.model=folder", "teacher.revision=main"], "is a folder. Remove teacher.revision"),
    ],
)
def test_a_revision_that_cannot_be_used_is_refused(hub, flash, tiny_model, words, message):
    Path("folder").symlink_to(tiny_model)
    result = flash("plan", "opd", f"teacher.model={NAME}", *words)
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize("name", ["1.10", "0123456", "12e3456", "1e5", "1" * 40, "2024-08-06"])
def test_a_revision_that_looks_like_a_number_is_read_as_written(tmp_path, name):
    text = f"model: m\nrevision: {name}\nteacher: {{revision: {name}}}\ndata: {{train: t}}"
    (file := tmp_path / "flash.yaml").write_text(text)
    config = Draft.read(file).parsed("opd")
    assert config.revision == config.teacher.revision == name
    assert Draft.read(None).assigned([f"revision={name}"]).given == {"revision": name}


@pytest.mark.parametrize(
    "words, expected",
    [
        (["model=a/m"], ("v1", "v2")),
        (["model=b/m"], (None, "v2")),
        (["revision=v3", "model=b/m"], ("v3", "v2")),
        (["teacher.model=b/t"], ("v1", None)),
        (["teacher.model=served", "teacher.tokenizer=a/t"], ("v1", "v2")),
    ],
)
def test_a_revision_belongs_to_the_model_it_was_written_for(words, expected):
    values = {"model": "a/m", "revision": "v1", "teacher": {"model": "a/t", "revision": "v2"}}
    draft = Draft.read(None).set(values | {"data.train": "t"}, "test")
    config = draft.assigned(words).parsed("opd")
    assert (config.revision, config.teacher.revision) == expected
