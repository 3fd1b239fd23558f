"""Rented GPUs. The tests play SkyPilot's controller, and the storage is a local S3 server."""

import json
import os
import re
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import s3fs
import yaml
from hypothesis import given
from hypothesis import strategies as st

import flash as api
from flash.config.load import parse_assignment
from flash.config.worker import WorkerConfig
from flash.launch.rental import cheapest_offers
from flash.remote import host
from flash.remote.job_spec import JobSpec, Status
from flash.remote.monitor import JobMonitor
from flash.remote.scheduler import JobHandle
from flash.remote.skypilot import cli as sky_cli
from flash.remote.skypilot import scheduler as sky_scheduler
from flash.remote.store import Unreachable, open_store
from flash.runs.directory import RunDirectory
from tests import shapes, tiny
from tests.conftest import wait_until
from tests.forking import FORKING_PATH
from tests.hub import serving_hub
from tests.remote.conftest import SECRET, files_holding, linux_only, steps_of

HERE = Path(__file__).parent
SKY_PYTHON = Path(os.environ.get("SKY_PYTHON", HERE.parents[1] / ".venv/sky/bin/python"))
KEYS = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
NAN = float("nan")
STALLS_AFTER_A_SAVE = """
grade = reward
def reward(completion):
    saved = os.path.join(os.path.dirname(__file__), "run/checkpoints/step-2")
    if "STALLS" in os.environ and os.path.isdir(saved):
        time.sleep(1)
    return grade(completion)
"""


def machine(name, price, spot_price=NAN, count=1, cloud="AWS"):
    prices = {"price": price, "spot_price": spot_price}
    return {"accelerator_name": name, "accelerator_count": count, "cloud": cloud, **prices}


MACHINES = [
    machine("T4", 0.3),
    machine("L4", 0.8, 0.5),
    machine("A10G", 1.0, 0.4),
    machine("RTX4090", 0.2, cloud="Vast"),
    machine("A100", 2.0),
    machine("A100-80GB", 3.0),
    machine("H100", 6.0),
    machine("H200-SXM", 7.0),
    machine("H100", 40.0, count=8),
]


class Sky:
    def __init__(self, file):
        self.file = file

    def __getitem__(self, key):
        return json.loads(self.file.read_text())[key]

    def set(self, **values):
        self.file.write_text(json.dumps(json.loads(self.file.read_text()) | values))

    def set_status(self, status):
        self.set(jobs=[*self["jobs"][:-1], self["jobs"][-1] | {"status": status}])

    def boot(self, disk):
        """A new machine, which has nothing of this one's but what the task gives it."""
        disk.mkdir()
        task = yaml.safe_load(self["task"])
        own = {"PATH": os.defpath, "HOME": str(disk), "TMPDIR": str(disk), "OMP_NUM_THREADS": "1"}
        own["TESTS_CACHE_DIR"] = os.environ["TESTS_CACHE_DIR"]
        self.set_status("RUNNING")
        with (disk.parent / ".machines.log").open("a") as log:
            return subprocess.Popen(
                ["bash", "-c", task["run"]],
                cwd=disk,
                env=own | task["envs"] | self["secrets"],
                stdout=log,
                stderr=log,
            )


@pytest.fixture
def sky(tmp_path, monkeypatch):
    (folder := tmp_path / ".sky").mkdir()
    (folder / "sky").write_text(f'#!/bin/sh\nexec {sys.executable} -IS {HERE}/fake_sky.py "$@"\n')
    (folder / "sky").chmod(0o755)
    clouds = {"default": {"AWS": ["compute", "storage"], "Vast": ["storage"]}}
    state = {"calls": [], "jobs": [], "check": clouds, "gpus": {"all": MACHINES}}
    (folder / "sky.json").write_text(json.dumps(state))
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_SKY", str(folder / "sky.json"))
    # In this process, which has imported torch already.
    monkeypatch.setattr("flash.cli.detach.run_detached", lambda work, *rest: work(*rest))
    return Sky(folder / "sky.json")


@pytest.fixture
def rented(sky, bucket, remote_project):
    """The words that send a run to a rented machine."""
    plain = ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED")
    variables = {name: os.environ[name] for name in plain}
    return [
        *("worker.kind=skypilot", "worker.image=example/flash-worker:1", "output=run"),
        *(f"worker.storage={bucket}/my runs", f"worker.env={json.dumps(variables)}"),
        f"worker.secrets={json.dumps([*KEYS, 'GRADER_PASS'])}",
        f"worker.python={sys.executable}",
    ]


@pytest.fixture
def submit(flash, rented, monkeypatch):
    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr("flash.cli.train.is_detached", lambda: True)
            result = flash("train", "grpo", "--detach", *rented, *words)
        assert result.code == 0, result.err
        return RunDirectory(Path("run").absolute()), result

    return run


def write_wheel(path):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("only_required.py", "EIGHT = 8\n")
        info = "only_required-1.dist-info"
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: only-required\nVersion: 1\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@linux_only
@pytest.mark.timeout(600)
def test_a_preempted_run_resumes_from_storage_and_ends_with_the_laptop_gone(
    sky, submit, flash, remote_project
):
    write_wheel(remote_project / "only_required-1-py3-none-any.whl")
    (remote_project / "requirements.txt").write_text("--no-index\n-f .\nonly-required\npsutil\n")
    reward = remote_project / "environment.py"
    reward.write_text(f"import only_required\n{reward.read_text()}{STALLS_AFTER_A_SAVE}")
    learning = (
        "train.steps=6",
        "train.save_every=2",
        "train.keep_checkpoints=0",
        "engine.agent_loop_workers=1",
        f"worker.env.PYTHONPATH={FORKING_PATH}",
    )
    run, said = submit(*learning, "worker.spot=true", "worker.backend=embedded")
    assert "1 x A10G on spot" in said.out and "first be tried on the worker" in said.err
    assert said.out.index("Estimated cost: $") < said.out.index("Sending")

    # The first machine is too slow to finish.
    task = sky["task"]
    sky.set(task=task.replace("envs:\n", "envs:\n  STALLS: 'yes'\n"))
    with sky.boot(remote_project / ".first") as first:
        wait_until(lambda: flash("runs", "show", "run", "--json").json["checkpoints"], 400, 0.5)
        assert not run.checkpoint_steps()
        assert "It has: step-" in flash("runs", "show", "run/step-99").err
        assert flash("runs", "show", "run/step-2").code == 0 and run.checkpoint_steps() == [2]
        first.send_signal(signal.SIGTERM)
    sky.set(task=task)
    with sky.boot(remote_project / ".second") as second:
        assert second.wait() == 0, (remote_project / ".machines.log").read_text()

    summary = flash("runs", "show", "run", "--json").json
    assert (summary["state"], steps_of(run)) == ("succeeded", list(range(1, 7)))
    assert [attempt["from_step"] > 0 for attempt in summary["attempts"]] == [False, True]
    files, place = s3fs.S3FileSystem(skip_instance_cache=True), summary["remote"]["storage"]
    for name in ("adapter/adapter_model.safetensors", "metrics.jsonl", "run.json"):
        assert files.cat_file(f"{place}/{name}") == (run.path / name).read_bytes()
    stored = files.cat(files.find(place))
    assert not [name for name, data in stored.items() if SECRET.encode() in data or ".zip" in name]
    assert SECRET not in task + str(sky["calls"]) + (remote_project / ".machines.log").read_text()
    assert not files_holding(SECRET, run.path)


@linux_only
def test_the_machine_stops_itself_at_the_spending_cap(sky, submit, flash, remote_project):
    run, _ = submit("worker.max_cost=2", "worker.backend=embedded")
    handle = JobHandle.read(run)
    store = open_store(handle.storage)
    allowed = JobSpec.read(store, handle.job).max_seconds
    assert allowed == 2 / yaml.safe_load(sky["task"])["resources"]["max_hourly_cost"] * 3600

    # An earlier machine has used nearly all of it, and this one is at work when the rest goes.
    used = allowed - host.UNSEEN_SECONDS - host.SAVING_SECONDS - 1.5
    replace(Status("", 0), machine_seconds=used).write(store, handle.job)
    with sky.boot(remote_project / ".disk") as process:
        assert process.wait() == 1

    summary = flash("runs", "show", "run", "--json").json
    assert summary["state"] != "running" and not summary["adapter"]
    assert "worker.max_cost" in summary["remote"]["ending"]["message"]


@pytest.mark.parametrize(
    ("model", "words", "card", "price"),
    [
        ("small", [], "L4", 0.8),
        ("small", ["worker.spot=true"], "A10G", 0.4),
        ("small", ["worker.infra=vast"], "RTX4090", 0.2),
        ("small", ["worker.gpu=a100"], "A100-80GB", 3.0),
        ("hybrid-moe-35b", ["worker.gpu=auto", "worker.gpus=8"], "H100", 40.0),
        ("dense-8b", ["rollout.max_completion_tokens=32000"], "H100", 6.0),
        # An L4 holds this too, and is cheaper by the hour.
        ("dense-4b", ["train.steps=500", "rollout.max_completion_tokens=1024"], "A100", 2.0),
    ],
)
def test_the_card_with_the_cheapest_run_is_chosen(sky, project, flash, model, words, card, price):
    config = (f"model={shapes.save_config(model, project / model)}", "worker.storage=s3://b")
    plan = flash("plan", "grpo", "--json", "worker.kind=skypilot", *config, *words).json
    rental = plan["rental"]
    costs = [one["estimated_dollars"] for one in (rental, *rental["runners_up"])]
    assert costs == sorted(costs) and plan["estimate"]["cost"] == costs[0]
    assert (rental["accelerator"], rental["dollars_an_hour"]) == (card, price)
    hours = rental["estimated_seconds"] / 3600
    assert rental["estimated_dollars"] == pytest.approx(price * hours, abs=0.02)


@given(st.lists(st.builds(machine, st.sampled_from(["L4", "H100", "H100-SXM", "T4"]), st.floats())))
def test_each_card_is_offered_once_at_its_lowest_real_price(machines):
    offers = cheapest_offers(machines, {"aws"}, WorkerConfig())
    prices = {}
    for one in sorted((m for m in machines if m["price"] > 0), key=lambda m: -m["price"]):
        prices[one["accelerator_name"].partition("-")[0].lower()] = one["price"]
    assert {offer.gpu.key: offer.price for offer in offers} == prices
    assert [offer.price for offer in offers] == sorted(prices.values())


@pytest.mark.parametrize(
    ("words", "fails", "message"),
    [
        (["worker.max_cost=0.05"], None, "but worker.max_cost is 0.05"),
        (["worker.gpu=b200"], None, "no price for 1 x B200 in aws. It has: l4, a10g"),
        (["worker.image=null"], None, "set worker.image"),
        (["worker.storage=s3://no-such-bucket"], None, "cannot write to s3://no-such-bucket"),
        (["worker.storage=nowhere://a"], None, "cannot be opened"),
        (["worker.secrets=NOT_SET"], None, "NOT_SET, which is not set"),
        ([], "jobs launch", "'sky jobs launch' failed:\n  sky.exceptions.Resources"),
    ],
)
def test_a_refused_run_rents_nothing(sky, rented, flash, words, fails, message):
    sky.set(fails=fails)
    result = flash("train", "sft", *rented, *words)
    assert result.code == 2 and message in result.err
    assert not sky["jobs"] and not Path("run").exists()


def test_without_skypilot_a_named_card_is_still_planned(project, flash, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    words = ("plan", "grpo", "--json", "worker.kind=skypilot", "worker.storage=s3://b")
    assert "is not on the PATH" in flash(*words).err
    assert "no estimate of the cost" in flash(*words, "--gpu", "h100").json["warnings"][0]


def test_a_job_that_has_no_machine_yet_is_called_off(sky, rented, submit, flash):
    run, _ = submit()
    assert flash("runs", "cancel", "run", "--json").json["state"] == "cancelled"
    assert sky["jobs"][0]["status"] == "CANCELLED"

    result = flash("runs", "resume", "run", "worker.wait_minutes=0.001")
    assert result.code == 1 and "No machine came" in result.err
    assert [job["status"] for job in sky["jobs"]] == [
        "CANCELLED"
    ] * 2 and not run.is_running_remotely()


def test_another_image_names_its_own_user_for_runpod(sky, submit):
    submit("worker.env.SKYPILOT_RUNPOD_DOCKER_USERNAME=root")
    assert yaml.safe_load(sky["task"])["envs"]["SKYPILOT_RUNPOD_DOCKER_USERNAME"] == "root"


def test_the_machine_is_sent_the_commit_that_was_checked_here(submit, tmp_path, monkeypatch):
    with serving_hub(monkeypatch, tmp_path / ".cache") as hub:
        commit = hub.push("team/tiny", tiny.save_model(tmp_path / ".model"), "v1")
        run, _ = submit("model=team/tiny", "revision=v1")
    handle = JobHandle.read(run)
    spec = JobSpec.read(open_store(handle.storage), handle.job)
    assert spec.config["revision"] == run.record()["revision"] == commit


def test_a_machine_that_fails_without_a_word_fails_the_run(sky, submit, flash):
    submit()
    sky.set_status("FAILED_SETUP")
    summary = flash("runs", "show", "run", "--json").json
    assert (summary["state"], summary["failure"]) == ("failed", "infrastructure")
    assert "FAILED_SETUP" in summary["error"] and "sky jobs logs 7" in summary["error"]


def test_a_worker_that_is_gone_is_given_up_only_when_told(sky, submit, flash):
    run, _ = submit()
    sky.set(fails="jobs queue")
    result = flash("runs", "cancel", "run")
    assert result.code == 1 and "is not cancelled" in result.err and run.is_running_remotely()
    result = flash("runs", "cancel", "run", "--now", "--json")
    assert result.json["state"] == "cancelled" and "may still be running" in result.err


def test_an_api_caller_that_stops_following_gets_no_error_of_the_command_line(
    sky, rented, flash, monkeypatch
):
    def lose_the_connection(*_, **__):
        raise Unreachable("No answer.")

    def shut_down(*_, **__):
        signal.raise_signal(signal.SIGTERM)

    values = dict(map(parse_assignment, rented))
    monkeypatch.setattr(JobMonitor, "wait", shut_down)
    with pytest.raises(KeyboardInterrupt):
        api.train("sft", None, values | {"output": "interrupted"})

    monkeypatch.setattr(JobMonitor, "wait", lose_the_connection)
    with ThreadPoolExecutor() as threads, pytest.raises(api.FlashError, match="which goes on"):
        threads.submit(api.train, "sft", None, values | {"output": "lost"}).result()
    assert all(RunDirectory(Path(name)).is_running_remotely() for name in ("interrupted", "lost"))

    result = flash("train", "sft", *rented)
    assert (result.code, result.err.count("No answer.\nFlash has stopped following")) == (1, 1)
    assert "flash runs logs run --follow" in result.out


def test_a_plan_ends_with_its_hydra_overrides(sky, project, flash):
    out = flash("plan", "grpo", "worker.kind=skypilot", "worker.storage=s3://b").out
    headings = ("Setting", "Estimated peak memory", "Estimated cost", "Hydra overrides")
    assert sorted(headings, key=out.index) == list(headings)


@pytest.mark.skipif(not SKY_PYTHON.exists(), reason="'make test' installs SkyPilot in .venv/sky")
def test_skypilot_itself_takes_the_task_and_the_commands(sky, submit, flash, tmp_path, monkeypatch):
    awkward = "a 'b' $HOME: #é"
    run, _ = submit("worker.spot=true", f"worker.env.NOTE={json.dumps(awkward)}")
    flash("runs", "cancel", "run")
    sky_cli.accelerators("aws/us-east-1")
    (task := tmp_path / "task.yaml").write_text(sky["task"])
    calls = [[str(task) if w.endswith("task.yaml") else w for w in call] for call in sky["calls"]]
    quiet = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "SKYPILOT_DISABLE_LOCAL_API_SERVER": "1"}
    done = subprocess.run(
        [SKY_PYTHON, "-I", HERE / "real_sky.py", json.dumps(calls)],
        env=quiet | sky["secrets"] | {"HOME": str(tmp_path), "PATH": os.defpath},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    real, job = json.loads(done.stdout.splitlines()[-1]), run.job_handle()["job"]

    launch, resources = real["launch"], real["launch"]["resources"]
    assert (launch["name"], launch["asks"], real["cancelled"]) == (job, False, job)
    assert (launch["envs"]["NOTE"], launch["secrets"]["GRADER_PASS"]) == (awkward, SECRET)
    assert launch["run"] == yaml.safe_load(sky["task"])["run"]
    assert (resources["accelerators"], resources["use_spot"]) == ({"A10G": 1}, True)
    assert resources["max_hourly_cost"] == 0.5 and "flash-worker:1" in str(resources["image_id"])
    dockerfile = (HERE.parents[1] / "Dockerfile.worker").read_text()
    assert launch["runpod_user"] == re.search(r"useradd .* (\w+) \\", dockerfile)[1]
    assert real["no_controller"] == sky_cli.NO_CONTROLLER and not real["restarts_the_controller"]
    assert {s: s.startswith(sky_scheduler.ENDED) for s in real["ended"]} == real["ended"]

    answers = {tuple(call): text for call, text in zip(calls, real["outputs"], strict=True)}
    monkeypatch.setattr(sky_cli, "_run", lambda *words: answers[words])
    (offer,) = cheapest_offers(sky_cli.accelerators(None), sky_cli.enabled_clouds(), WorkerConfig())
    assert (offer.gpu.key, offer.price) == ("l4", 0.8)
    assert (
        "FAILED_SETUP. A reason."
        in sky_scheduler.SkyPilotScheduler(replace(JobHandle.read(run), job="a")).result().message
    )
