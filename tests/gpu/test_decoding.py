"""The decoding kernels as they are compiled, at the sizes of real models."""

import pytest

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
