from contextlib import suppress

import numpy as np
import peft
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM, AutoTokenizer

from flash.algorithms.assembly import assemble
from flash.algorithms.opd import opd_loss
from flash.backends.embedded.backend import EmbeddedBackend
from flash.data.chat import Chat
from flash.engines.interface import Generated
from flash.errors import RunError
from flash.teachers.translation import Signal
from flash.trainer import logprobs
from flash.trainer.interface import TrainSequence
from flash.trainer.logprobs import TokenScores
from flash.trainer.micro_batches import lay_out
from flash.training.guards import Guards
from tests import tiny
from tests.algorithms.test_grpo import make_learner
from tests.conftest import many_held_out_rows, train_here
from tests.teachers.server import Fault, TeacherServer

TOP_K = 5


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its head is padded further than the student's."""
    folder = tmp_path_factory.mktemp("teacher")
    return tiny.save_model(folder, "qwen3", seed=1, vocab_size=320, initializer_range=0.3)


@pytest.fixture
def opd_job(make_job, teacher):
    def make(*settings):
        return make_job(f"teacher.model={teacher}", "environment=null", *settings, algorithm="opd")

    return make


def plain_loss(student, teacher, samples, loss):
    """The mean over tokens, from whole distributions of whole sequences."""
    losses, gaps = [], []
    for prompt, completion in samples:
        tokens, sampled = torch.tensor([prompt + completion]), torch.tensor(completion)
        ours, theirs = (
            Categorical(logits=model(tokens).logits[0, len(prompt) - 1 : -1, : tiny.VOCAB])
            for model in (student, teacher)
        )
        gaps.append((ours.log_prob(sampled) - theirs.log_prob(sampled)).detach())
        if loss == "reverse_kl":
            losses.append(gaps[-1] * ours.log_prob(sampled))
            continue
        top = theirs.probs.topk(TOP_K).indices
        listed = (each.probs.gather(-1, top) for each in (theirs, ours))
        with_rest = (torch.cat([p, 1 - p.sum(-1, keepdim=True)], -1) for p in listed)
        losses.append(kl_divergence(*map(Categorical, with_rest)))
    return torch.cat(losses).mean(), torch.cat(gaps).mean()


@pytest.mark.parametrize("packing", ["false", "true"])
@pytest.mark.parametrize("loss", ["reverse_kl", "forward_kl"])
def test_the_loss_and_its_gradient_match_a_plain_reference(
    opd_job, teacher, project, monkeypatch, loss, packing
):
    job = opd_job(
        *(f"opd.loss={loss}", f"opd.top_k={TOP_K}", f"engine.packing={packing}"),
        *("engine.micro_batch_tokens=128", "train.max_grad_norm=1e6"),
    )
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", 7 * tiny.PADDED_VOCAB)
    samples, backend = [], EmbeddedBackend(job, Chat(AutoTokenizer.from_pretrained(teacher)))
    backend._optimizer = torch.optim.SGD(backend.model.weights.values())
    backend.model.save(project / "start")
    before = backend.model.snapshot()

    def scripted(prompts, *_):
        samples.extend((p, list(range(n + 10, 2 * n + 11))[:8]) for n, p in enumerate(prompts))
        return [Generated(tokens, [-5.0] * len(tokens)) for _, tokens in samples]

    backend.generate = scripted
    with assemble(job, lambda _: backend, Guards(None)) as (opd, _):
        metrics = opd.step(1, 1.0)

    base, reference = map(AutoModelForCausalLM.from_pretrained, (job.model_folder, teacher))
    student = peft.PeftModel.from_pretrained(base, project / "start", is_trainable=True)
    expected, kl = plain_loss(student, reference.requires_grad_(False), samples, loss)
    expected.backward()
    assert metrics["teacher_kl"] == pytest.approx(kl.item(), rel=1e-4)
    assert metrics["loss"] == pytest.approx(
        (kl if loss == "reverse_kl" else expected).item(), rel=1e-4
    )
    for name, weight in student.named_parameters():
        if weight.requires_grad:
            name = name.replace(".default", "")
            moved = before[name] - backend.model.weights[name]
            torch.testing.assert_close(moved, weight.grad, atol=2e-5, rtol=1e-3)


def test_a_span_shares_one_gap_and_an_unscored_token_gets_only_its_advantage():
    signal = Signal(np.array([0, 0, -1, 1]), np.array([-5.0, -0.5]))
    sequence = TrainSequence(np.arange(5), np.arange(1, 5), 0.25, 0.1, None, signal)
    batch = lay_out([sequence, sequence], True, torch.device("cpu"))
    own = torch.tensor([-1.0, -2.0, -9.0, -1.5] * 2, requires_grad=True)
    losses, metrics = opd_loss(TokenScores(own, own, None), batch, batch.teacher)
    losses.sum().backward()
    assert metrics["teacher_kl"].tolist() == [1, 1, 0, -1] * 2
    assert own.grad.tolist() == pytest.approx([1.9, 1.9, -0.1, -1.1] * 2)


@pytest.mark.parametrize("loss", ["reverse_kl", "forward_kl"])
def test_a_teacher_equal_to_the_student_gives_zero_kl(opd_job, tiny_model, loss):
    job = opd_job(f"teacher.model={tiny_model}", f"opd.loss={loss}", "train.steps=1")
    with suppress(
        RunError
    ):  # With no rounding error at all, it rightly fails for learning nothing.
        train_here(job)
    held_out, step, *_ = job.run.metrics()
    zeros = [held_out["eval_teacher_kl"], step["teacher_kl"], step["loss"], step["grad_norm"]]
    assert zeros == pytest.approx([0] * 4, abs=1e-4)


def test_a_loss_that_is_not_finite_never_reaches_the_weights(opd_job, tiny_model):
    """The gap is clamped, so this loss has a finite gradient."""
    model, learner = make_learner(opd_job(f"teacher.model={tiny_model}"))
    before = model.snapshot()
    signal = Signal(np.array([0]), np.array([-np.inf], np.float32))
    sequence = TrainSequence(np.array([5, 6]), np.array([1]), 1.0, teacher=signal)
    assert not np.isfinite(learner.update([[sequence]], 1.0)["grad_norm"])
    torch.testing.assert_close(model.snapshot(), before, atol=0, rtol=0)


def test_held_out_teacher_kl_falls(project, flash, teacher, backend_here):
    many_held_out_rows(project)
    words = (
        f"teacher.model={teacher}",
        "train.steps=40",
        "opd.reward_weight=0",
        "train.eval_every=0",
        "output=o",
    )
    result = flash("train", "opd", *words)
    assert result.code == 0, result.err
    before, after = flash("runs", "show", "o", "--json").json["evaluations"]
    assert after["eval_teacher_kl"] < 0.93 * before["eval_teacher_kl"]
    assert "Held-out teacher KL" in result.out and "  reward" in result.out


def test_a_reward_is_mixed_in(opd_job, tiny_model):
    job = opd_job(f"teacher.model={tiny_model}", "environment=environment.py", "train.steps=1")
    (step,) = train_here(job)
    assert abs(step["teacher_kl"]) < 1e-4 and step["grad_norm"] > 0.1


def test_a_teacher_with_another_tokenizer_teaches_by_bytes(opd_job, project, flash):
    other = tiny.save_model(project / "other", seed=2)
    tiny.save_tokenizer(other, merges=[("a", "n"), ("e", "r"), ("S", "a")], reverse=True)
    steps = train_here(opd_job(f"teacher.model={other}"))
    # A random student writes many bytes that are not UTF-8, which the teacher cannot be shown.
    assert all(0.3 < line["teacher_coverage"] < 1 and line["grad_norm"] > 0 for line in steps)
    planned = flash("plan", "opd", f"teacher.model={other}", "--json").json
    assert "matched by their bytes" in planned["warnings"][0]
    refused = flash("plan", "opd", f"teacher.model={other}", "opd.loss=forward_kl")
    assert refused.code == 2 and "tokenizer is not the student's" in refused.err


@pytest.fixture
def served(project):
    folder = tiny.save_model(project / "served", seed=3, vocab_size=tiny.VOCAB)
    server = TeacherServer(folder)
    with server as url:
        settings = (f"teacher.url={url}", "teacher.model=teacher", f"teacher.tokenizer={folder}")
        yield server, folder, (*settings, "teacher.max_retries=0")


@pytest.mark.parametrize("loss", ["reverse_kl", "forward_kl"])
def test_an_endpoint_teaches_as_the_same_model_does_locally(opd_job, served, loss):
    _, folder, endpoint = served
    local = train_here(opd_job(f"opd.loss={loss}", f"teacher.model={folder}"))
    remote = train_here(opd_job(f"opd.loss={loss}", *endpoint))
    for name in ("loss", "teacher_kl", "grad_norm"):
        assert remote[0][name] == pytest.approx(local[0][name], rel=1e-3)


def test_a_step_with_no_signal_is_tried_again_and_then_fails_with_the_reason(opd_job, served):
    server, _, endpoint = served
    settings = (*endpoint, "data.eval=null", "rollout.prompts_per_step=1", "rollout.group_size=2")
    server.faults = [Fault(503)] * 3
    first, second = train_here(opd_job(*settings))
    assert (first["teacher_attempts"], first["teacher_missed"]) == (2, 1)
    assert (second["teacher_attempts"], second["teacher_missed"]) == (1, 0)
    server.always = Fault(503)
    with pytest.raises(RunError, match=r"no signal in 3 attempts.*503"):
        train_here(opd_job(*settings))


def test_an_endpoint_is_probed_before_launch(project, flash, served):
    server, _, endpoint = served
    server.key = "a-secret-key"
    result = flash("train", "opd", *endpoint)
    assert result.code == 2 and "teacher.api_key_env" in result.err
    assert not (project / "runs").exists()
