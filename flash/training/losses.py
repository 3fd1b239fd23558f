"""The GRPO family of losses. docs/grpo.md gives the formulas."""

import torch
from torch import Tensor

from flash.config.schema import GrpoConfig
from flash.training.logprobs import TokenScores
from flash.training.micro_batches import MicroBatch

# exp() of anything larger is of no use to a gradient, and soon overflows.
MAX_LOG_RATIO = 20.0


def grpo_loss(
    scores: TokenScores, batch: MicroBatch, config: GrpoConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """This micro-batch's share of the loss, and values per token for the metrics."""
    assert config.clip_low is not None and config.clip_high is not None
    logprobs_T = scores.logprobs_T
    # In a step's first update the policy is still the one that sampled, so the ratio is 1.
    old_T = logprobs_T.detach() if batch.old_logprobs_T is None else batch.old_logprobs_T
    log_ratio_T = logprobs_T - old_T
    if config.variant == "gspo":
        sums_S = log_ratio_T.new_zeros(len(batch.lengths_S))
        sums_S = sums_S.index_add(0, batch.owners_T, log_ratio_T)
        log_ratio_T = (sums_S / batch.lengths_S)[batch.owners_T]
    ratio_T = log_ratio_T.clamp(max=MAX_LOG_RATIO).exp()
    plain_T = -batch.advantages_T * ratio_T
    clipped_T = -batch.advantages_T * ratio_T.clamp(1 - config.clip_low, 1 + config.clip_high)
    loss_T = torch.where(clipped_T > plain_T, clipped_T, plain_T)
    metrics = {"clip_fraction": (clipped_T > plain_T).float(), "entropy": -logprobs_T}
    if batch.reference_logprobs_T is not None:
        metrics["kl"] = k3(batch.reference_logprobs_T - logprobs_T)
        loss_T = loss_T + config.kl_coef * metrics["kl"]
    if scores.entropy_T is not None:
        loss_T = loss_T - config.entropy_coef * scores.entropy_T
    return (loss_T * batch.weights_T).sum(), metrics


def sampler_gap(scores: TokenScores, batch: MicroBatch) -> dict[str, Tensor]:
    """How far the sampler's probabilities are from the trainer's, at the same weights."""
    gap_T = (scores.raw_logprobs_T - batch.sampler_logprobs_T).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return {"rollout_kl": k3(gap_T), "rollout_prob_error": gap_T.abs().exp()}


def k3(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(p || q), never negative, from log q - log p at samples of p."""
    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
