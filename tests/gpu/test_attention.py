"""The trainer's attention kernels as they are compiled, at the sizes of real models."""

import pytest
import torch

from tests.trainer.test_fast_paths import attention_errors

SHAPES = [(96, [180, 1, 400, 64, 77]), (1, [2, 2]), (300, [3000]), (129, [1024, 1024])]


@pytest.mark.parametrize("sizes", [(32, 32, 64), (9, 3, 64), (32, 8, 128), (28, 4, 128)])
def test_packed_attention_and_its_slopes_are_those_of_separate_sequences(sizes):
    errors = attention_errors(SHAPES, *sizes, torch.device("cuda"), torch.bfloat16)
    print(f"\nlargest error: {max(errors):.4f}")
    assert max(errors) < 0.01
