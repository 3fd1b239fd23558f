"""A finished run, for the tests of what comes after training."""

import shutil
from contextlib import nullcontext

import pytest

import flash as api
from flash.runs.events import Events
from flash.runs.job import Job
from flash.supervision.supervisor import Attempt
from tests import tiny
from tests.conftest import write_project

SYSTEM = "Use letters."


def keep_children_here(monkeypatch):
    """Trains and evaluates in this process, which spares seconds of imports."""
    from flash.backends.embedded.__main__ import work as train
    from flash.evaluation.child import work as evaluate

    works = {"flash.backends.embedded": train, "flash.evaluation.child": evaluate}
    in_a_process = Attempt.supervise

    def supervise(attempt, launch):
        work = next((works[word] for word in launch.command if word in works), None)
        if work is None:
            return in_a_process(attempt, launch)
        job = Job.load(launch.command[-2])
        try:
            return work(job, Events(job.run.events_file))
        finally:
            attempt._relay()

    monkeypatch.setattr("flash.hardware.machine.usable_cpus", lambda: 1)  # One reward worker.
    monkeypatch.setattr(Attempt, "supervise", supervise)
    monkeypatch.setattr("flash.launch.local.backend_standing_by", lambda *_: nullcontext())
    monkeypatch.setattr("flash.evaluation.evaluate.standing_by", lambda _: nullcontext())


@pytest.fixture
def children_here(monkeypatch):
    keep_children_here(monkeypatch)


@pytest.fixture(scope="session")
def finished(tmp_path_factory, tiny_model):
    """A GRPO run that writes letters, which SFT taught it quickly. Tests only read it."""
    folder = tmp_path_factory.mktemp("finished")
    write_project(folder, tiny_model)
    rows = [{"prompt": f"Say {'hi' * (n % 5)} {n}", "answer": "F" * 12} for n in range(8)]
    lessons = {"train": tiny.write_rows(folder / "lessons.jsonl", rows), "eval": None}
    config, shared = folder / "flash.yaml", {"data.system_prompt": SYSTEM}
    with pytest.MonkeyPatch.context() as monkeypatch:
        keep_children_here(monkeypatch)
        values = shared | {"data": lessons, "train.steps": 12, "output": folder / "taught"}
        taught = api.train("sft", config, values, quiet=True)
        train = {"steps": 8, "save_every": 4, "learning_rate": 1e-4}
        values = shared | {"lora.init_from": taught, "train": train, "output": folder / "letters"}
        return api.train("grpo", config, values, quiet=True)


@pytest.fixture
def run(finished, project):
    """A copy, as runs/letters in the current folder."""
    return api.Run(shutil.copytree(finished.path, project / "runs" / "letters"))


def adapted(model, adapter=None):
    """Loaded by transformers and peft alone."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model)
    return PeftModel.from_pretrained(base, adapter) if adapter else base


def greedy(model, adapter, messages, tokens=8):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    padding = list(range(tiny.VOCAB, tiny.PADDED_VOCAB))
    output = adapted(model, adapter).generate(
        **inputs, max_new_tokens=tokens, do_sample=False, suppress_tokens=padding
    )
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def asked(text):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
