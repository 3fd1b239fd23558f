"""Data parallelism: which passes are this GPU's, and adding up what all of them found."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from flash.trainer.interface import TrainSequence


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def share(self, passes: list[list[TrainSequence]]) -> list[list[TrainSequence]]:
        """Sharded weights need every rank to make as many passes, so some get a weightless one."""
        spare = -len(passes) % self.size
        filler = [[replace(passes[-1][-1], weight=0.0)] for _ in range(spare)]
        return (passes + filler)[self.rank :: self.size]

    def sum_gradients(self, weights: list[nn.Parameter]) -> None:
        if self.size == 1:
            return
        flat = torch.cat([_gradient(weight).flatten() for weight in weights])
        dist.all_reduce(flat)
        for weight, summed in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.grad = summed.view_as(weight)

    def sum(self, totals: dict[str, float]) -> dict[str, float]:
        if self.size == 1:
            return totals
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, totals)
        return {name: sum(part[name] for part in gathered) for name in totals}


def _gradient(weight: nn.Parameter) -> torch.Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad
