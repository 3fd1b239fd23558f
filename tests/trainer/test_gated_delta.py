"""Gated-delta layers over packed sequences, held to transformers' own."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from flash.models.fused.layers import fuse, unfuse
from flash.models.fused.matching import is_gated_delta
from flash.trainer.chunks import CHUNK, cut
from flash.trainer.delta_probe import TOLERANCE, delta_error
from flash.trainer.delta_rule import DeltaRule
from flash.trainer.micro_batches import lay_out
from flash.trainer.packing_probe import enable_packing
from tests import tiny
from tests.trainer.test_fast_paths import CPU, adapted, assert_same, groups

# Prompts and completions that are shorter than the convolution, and on each side of a chunk's end.
LONG = [(70, [130, 1, 64]), (1, [65, 2]), (128, [63]), (2, [140, 90])]
SHORT = [(9, [3, 12, 1]), (4, [7])]


def hybrid(folder, family="qwen3_5_text"):
    model, scorer = adapted(tiny.save_model(folder, family))
    for layer in filter(is_gated_delta, model.module.modules()):
        # As initialised, the state is all but gone after a token.
        layer.A_log.data.copy_(torch.tensor([-6.0, -4, -2, 3]))
    return model, scorer


def outcome(model, scorer, shapes, packing):
    batch = lay_out(groups(shapes), packing, CPU)
    logprobs = scorer.score(batch).logprobs_T
    gradients = torch.autograd.grad(logprobs @ batch.weights_T, list(model.weights.values()))
    return logprobs.detach(), *gradients


@pytest.mark.parametrize(
    "family, shapes, checkpointing",
    [
        ("qwen3_5_text", LONG, False),
        ("qwen3_5_text", SHORT, True),
        ("qwen3_5_moe_text", SHORT, False),
    ],
)
def test_packing_keeps_every_weights_gradient(tmp_path, family, shapes, checkpointing):
    model, scorer = hybrid(tmp_path, family)
    expected = outcome(model, scorer, shapes, packing=False)

    assert enable_packing(model, scorer, tiny.VOCAB) is None
    if checkpointing:
        model.set_training(True)
        model.module.gradient_checkpointing_enable({"use_reentrant": False})

    fused = fuse(model.language, with_kernels=False)
    assert_same(outcome(model, scorer, shapes, packing=True), expected)
    unfuse(fused)
    assert_same(outcome(model, scorer, shapes, packing=True), expected)


def test_bfloat16_is_well_within_the_probes_tolerance_at_the_real_head_size():
    error = delta_error(Qwen3_5GatedDeltaNet, Qwen3_5TextConfig(), CPU, torch.bfloat16)
    assert error < TOLERANCE / 2


@pytest.mark.parametrize("lost", [1, 3])
def test_a_wrong_backward_pass_leaves_packing_off(tmp_path, monkeypatch, lost):
    """The slope in the keys, or that in the decays."""
    sound = DeltaRule.backward

    def backward(ctx, slope):
        return tuple(0 * x if n == lost else x for n, x in enumerate(sound(ctx, slope)))

    monkeypatch.setattr(DeltaRule, "backward", backward)

    assert "differed from the plain one" in enable_packing(*hybrid(tmp_path), tiny.VOCAB)


@pytest.mark.parametrize("seed", range(20))
def test_the_chunks_that_lead_to_a_token_are_its_own_sequence(seed):
    random = np.random.RandomState(seed)
    sizes = [1, 2, 3, 30, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK]
    shapes = [(random.choice(sizes), random.choice(sizes, random.randint(1, 4))) for _ in range(3)]
    sequences = groups(shapes, seed)
    batch = lay_out(sequences, True, CPU)
    tokens = [*batch.tokens_RW[0].tolist(), None]

    chunks = cut(tuple(batch.boundaries), tuple(batch.packing.seen_boundaries), 3, CPU)

    rows = zip(chunks.windows_NW.tolist(), chunks.is_token_NC.sum(1).tolist(), strict=True)
    earlier, histories = [[None] * 3] * chunks.counts[0], []
    for count, parents in zip(chunks.counts, chunks.parents, strict=True):
        earlier = [earlier[p] for p in (range(count) if parents is None else parents)]
        for index in range(count):
            window, length = next(rows)
            assert [tokens[place] for place in window[:3]] == earlier[index][-3:]
            earlier[index] = earlier[index] + [tokens[place] for place in window[3 : 3 + length]]
        histories += [history[3:] for history in earlier]
    assert all(sequence.tokens.tolist() in histories for sequence in sequences)
    assert chunks.windows_NW[:, 3:].flatten()[chunks.slots_T].tolist() == list(
        range(len(tokens) - 1)
    )
