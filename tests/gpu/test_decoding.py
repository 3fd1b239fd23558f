"""The decoding kernels as they are compiled, at the sizes of real models."""

import pytest
import torch

from flash.engines.vllm.decoding.sampling import draw
from tests import decoding


@pytest.mark.parametrize(
    ("heads", "group", "size", "has_norms"),
    [(32, 1, 64, False), (3, 3, 64, False), (8, 4, 128, True), (4, 7, 128, False)],
)
def test_attention_reads_each_sequences_own_pages(heads, group, size, has_norms):
    lengths = [1, 16, 17, 64, 65, 1100, *range(100, 900, 37), 0, 0]
    assert decoding.attention_error(lengths, heads, group, size, has_norms, "cuda") < 0.02


@pytest.mark.parametrize("tokens", [4, 24, 48, 96, 128])
@pytest.mark.parametrize(("outputs", "width"), [(2048, 8192), (2560, 9728), (6144, 2048)])
def test_products_and_their_norm_are_torchs(tokens, outputs, width):
    assert max(decoding.product_errors(tokens, outputs, width, "cuda")) < 0.01


@pytest.mark.parametrize("rank", [1, 16, 72])
def test_a_merged_weight_is_right_on_average(rank):
    unchanged, kept = decoding.merge_figures(2048, 2000, rank, "cuda")
    assert unchanged and kept == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("temperature", [0.0, 0.7, 1.0])
def test_tokens_are_drawn_as_often_as_their_probabilities_say(temperature):
    rows, size = 60_000, 151_936
    torch.manual_seed(0)
    logits = 4 * torch.randn(size, device="cuda")
    logits[140_000:] = -torch.inf
    seeds = torch.randint(-(2**62), 2**62, (rows // 100,), device="cuda").repeat_interleave(100)
    temperatures = torch.full((rows,), temperature, device="cuda")
    positions = torch.arange(rows, device="cuda") % 100

    tokens, logprobs = draw(logits.expand(rows, -1), temperatures, seeds, positions)

    expected = rows * (logits / max(temperature, 1e-6)).softmax(0)
    counts, is_common = tokens.bincount(minlength=size), expected > 20
    deviations = (counts - expected)[is_common].square() / expected[is_common]
    print(f"\nchi-squared a token: {deviations.mean():.2f}, over {len(deviations)}")
    assert deviations.mean() < 1.5 and tokens.max() < 140_000
    torch.testing.assert_close(logprobs, logits.log_softmax(0)[tokens], atol=1e-4, rtol=0)
