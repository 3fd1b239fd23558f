"""Each completion of a step is accounted for once, whatever the engine does."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from flash.backends.embedded.backend import EmbeddedBackend
from flash.data.chat import Chat
from flash.data.store import Example
from flash.engines.interface import Generated, Sampling
from flash.environments.pool import RewardPool
from flash.errors import RunError
from flash.rollouts.batch_collector import BatchCollector
from flash.runs.jsonl import Follower
from tests.conftest import train_here, wait_until

SAMPLING = Sampling(8, 1.0, 1.0, None, [], [2])
EXAMPLES = [Example(f"row {n}", {}, [{"role": "user", "content": "?"}], [n]) for n in (10, 11, 12)]
FATES = ["quiet", "announced", "twice", "changed", "lost", "announced and lost", "malformed"]


@pytest.fixture(scope="module")
def chat(tiny_model):
    return Chat(AutoTokenizer.from_pretrained(tiny_model))


class Unreliable:
    def __init__(self, fates):
        self.fates, self.met, self.seeds = iter(fates), [], []

    def generate(self, prompts, sampling, finished, images):
        self.seeds.append(sampling.seed)
        return [self._one(index, prompt, finished) for index, prompt in enumerate(prompts)]

    def _one(self, index, prompt, finished):
        self.met.append(fate := next(self.fates, "quiet"))
        output = Generated([*prompt, 2], [0.0, 0.0])
        for _ in range(fate.startswith("announced") + 2 * (fate == "twice")):
            finished(index, output)
        if fate == "changed":
            finished(index, Generated([99], [0.0]))
        if fate == "malformed":
            return replace(output, logprobs=[0.0])
        return Generated([], []) if "lost" in fate else output


@given(st.lists(st.sampled_from(FATES), max_size=18), st.integers(0, 2))
def test_every_request_ends_as_one_completion_or_as_missing(chat, fates, retries):
    sampler = Unreliable(["quiet", *fates])
    rollouts = BatchCollector(sampler, chat, None, retries).roll(EXAMPLES, 2, SAMPLING)
    metrics, came = rollouts.metrics(), sum(fate in FATES[:4] for fate in sampler.met)
    assert (metrics["rollouts_requested"], metrics["completions"]) == (6, came)
    assert metrics["rollouts_missing"] == 6 - came
    assert metrics["rollouts_retried"] == len(sampler.met) - 6
    assert metrics["rollouts_duplicate"] == sum(f in ("twice", "changed") for f in sampler.met)
    assert len(set(sampler.seeds)) == len(sampler.seeds) <= retries + 1
    assert came == 6 or len(sampler.seeds) == retries + 1
    for example, group in zip(EXAMPLES, rollouts.groups, strict=True):
        assert len(group) <= 2
        assert all(rollout.generated.tokens == [*example.tokens, 2] for rollout in group)


def test_an_engine_that_gives_nothing_or_too_few_answers_stops_the_step(chat):
    with pytest.raises(RunError, match="0 completions for 6") as raised:
        BatchCollector(Unreliable(["lost"] * 18), chat, None).roll(EXAMPLES, 2, SAMPLING)
    assert raised.value.kind == "infrastructure"
    short = Unreliable([])
    short.generate = lambda *_: [Generated([5], [0.0])]
    with pytest.raises(RunError, match="cannot be matched"):
        BatchCollector(short, chat, None).roll(EXAMPLES, 2, SAMPLING)


def test_scoring_starts_during_generation_and_happens_once(chat, tmp_path):
    calls = tmp_path / "calls"
    source = f"""
def reward(completion):
    open({str(calls)!r}, "a").write("x")
    return len(completion)
"""
    (tmp_path / "env.py").write_text(source)

    class Waiting:
        def generate(self, prompts, sampling, finished, images):
            outputs = [Generated([40] * n, [0.0] * n) for n in (1, 2, 3)]
            finished(2, outputs[2])
            finished(2, outputs[2])
            wait_until(calls.exists)
            return outputs

    with RewardPool(str(tmp_path / "env.py"), 2, 30) as rewards:
        rollouts = BatchCollector(Waiting(), chat, rewards).roll(EXAMPLES, 1, SAMPLING)
    assert [r.score.value for r in rollouts.flat] == [1, 2, 3] and calls.read_text() == "xxx"


@pytest.mark.parametrize("algorithm", ["grpo", "opd"])
def test_a_prompt_that_never_completes_is_masked_and_counted(
    make_job, tiny_model, monkeypatch, algorithm
):
    generate, seen = EmbeddedBackend.generate, []

    def lossy(self, prompts, sampling, *_):
        seen.append(sampling)
        outputs = zip(prompts, generate(self, prompts, sampling), strict=True)
        return [Generated([], []) if prompt == prompts[0] else output for prompt, output in outputs]

    monkeypatch.setattr(EmbeddedBackend, "generate", lossy)
    words = ("rollout.top_k=50", "rollout.top_p=0.9", "rollout.min_p=0.01")
    words += (f"teacher.model={tiny_model}",)
    job = make_job(*words, algorithm=algorithm)
    for line in train_here(job):
        counts = [line[f"rollouts_{name}"] for name in ("requested", "retried", "missing")]
        assert (counts, line["completions"]) == ([16, 8, 4], 12) and line["grad_norm"] > 0
    assert "rollouts_missing" in str(Follower(job.run.events_file).read())
    # Steps, retries and evaluations share one definition, and each has a seed of its own.
    assert {(s.top_k, s.top_p, s.min_p, s.max_tokens) for s in seen} == {(50, 0.9, 0.01, 8)}
    assert len({s.seed for s in seen}) == len(seen) == 4 * 3


def test_a_sampler_without_the_current_adapter_stops_the_run(make_job, monkeypatch):
    generate, first = EmbeddedBackend.generate, {}

    def stale(self, prompts, sampling, *_):
        current = self.model.snapshot()
        self.model.assign(first.setdefault("weights", current))
        outputs = generate(self, prompts, sampling)
        self.model.assign(current)
        return outputs

    monkeypatch.setattr(EmbeddedBackend, "generate", stale)
    job = make_job("train.steps=20")
    with pytest.raises(RunError, match="not come from the policy being trained"):
        train_here(job)
    assert job.run.metrics()[1]["rollout_kl"] < 1e-6 and job.run.metrics()[-1]["step"] < 8
