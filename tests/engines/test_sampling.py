from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from flash.backends.embedded.backend import EmbeddedBackend
from flash.data.chat import Chat
from flash.data.store import Example
from flash.engines.interface import Generated, Sampling
from flash.engines.torch.sampler import pick_tokens
from flash.environments.pool import RewardPool
from flash.rollouts.batch_collector import BatchCollector
from tests import tiny

PLAIN = Sampling(12, 1.0, 1.0, None, [], [tiny.END])


@pytest.fixture
def chat(tiny_model):
    return Chat(AutoTokenizer.from_pretrained(tiny_model))


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "qwen3_5_text"])
def test_batched_cached_sampling_agrees_with_whole_forward_passes(make_job, project, chat, family):
    job = make_job(f"model={tiny.save_model(project / 'm', family)}", "engine.max_num_seqs=4")
    backend = EmbeddedBackend(job, chat)
    prompts = [list(range(10, 10 + length)) for length in (9, 9, 2, 2, 14, 5)]
    sampling = replace(PLAIN, temperature=1.3, end_tokens=list(range(40)))

    outputs = backend.generate(prompts, sampling)

    assert len({len(output.tokens) for output in outputs}) > 2
    for prompt, output in zip(prompts, outputs, strict=True):
        assert min(output.tokens[:-1], default=40) >= 40 and max(output.tokens) < tiny.VOCAB
        assert output.tokens[-1] < 40 or len(output.tokens) == 12
        logits = backend.model.module(torch.tensor([prompt + output.tokens])).logits
        expected = logits[0, len(prompt) - 1 : -1, : tiny.VOCAB].log_softmax(-1)
        chosen = expected[range(len(output.tokens)), output.tokens]
        assert output.logprobs == pytest.approx(chosen.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "changes, shares",
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 16 / 25, 0, 9 / 25]),
        ({"min_p": 0.3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_are_drawn_as_defined(changes, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20_000, -1)
    drawn = pick_tokens(logits, replace(PLAIN, **changes), torch.Generator().manual_seed(0))
    assert (drawn.bincount(minlength=4) / 20_000).tolist() == pytest.approx(shares, abs=0.012)


class Scripted:
    def __init__(self, completions):
        self.completions = completions

    def generate(self, prompts, sampling, finished, images):
        return [Generated(tokens, [0.0] * len(tokens)) for tokens in self.completions]


def roll(chat, completions, group_size):
    example = Example("row", {"answer": "1"}, [{"role": "user", "content": "?"}], [5])
    with RewardPool("gsm8k", 1, 30) as rewards:
        collector = BatchCollector(Scripted(completions), chat, rewards)
        return collector.roll([example], group_size, replace(PLAIN, stop=["é!", "never"])).flat


def test_a_completion_ends_at_its_stop_string_its_end_token_or_the_limit(chat):
    stopped, ended, cut = chat.encode(["1 é! 2", "so 1<|im_end|>", "and on"])
    rollouts = roll(chat, [stopped, ended, cut], 3)
    assert [(r.text, r.truncated, r.score.value) for r in rollouts] == [
        ("1 é!", False, 1.0),
        ("so 1", False, 1.0),
        ("and on", True, 0.0),
    ]
    assert [r.generated.tokens for r in rollouts] == [stopped[:5], ended, cut]


def test_the_seed_alone_decides_what_is_sampled(make_job, chat):
    backend, prompts, ended = EmbeddedBackend(make_job(), chat), [[5, 6], [7], [5, 6]], {}
    sampling = replace(PLAIN, end_tokens=list(range(60)))
    first = backend.generate(prompts, sampling, ended.__setitem__)
    assert backend.generate(prompts, sampling.reseeded("other")) != first
    assert backend.generate(prompts, sampling) == first and first[0] != first[2]
    assert ended == dict(enumerate(first))
