"""Exits with 0 if the training libraries import, and torch gets a gradient right on a device."""

import sys

import peft  # noqa: F401
import torch

if __name__ == "__main__":
    weights = torch.ones(8, 8, device=sys.argv[1], requires_grad=True)
    (weights @ weights).sum().backward()
    assert weights.grad is not None
    sys.exit(0 if bool((weights.grad == 16).all()) else "a matrix product came out wrong")
