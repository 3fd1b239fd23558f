"""Each algorithm's loss. Its page under docs/ gives the formulas."""

from functools import partial

import torch
from torch import Tensor

from flash.config.schema import Algorithm, GrpoConfig, RunConfig
from flash.trainer.logprobs import TokenScorer, TokenScores
from flash.trainer.micro_batches import MicroBatch, TeacherTargets

# exp() of anything larger is of no use to a gradient, and soon overflows.
MAX_LOG_RATIO = 20.0
# Below this, one minus a sum of fp32 probabilities is rounding error.
SMALLEST_REST = 1e-6
# A rare token's ratio can be huge, and would drown the rest of the batch.
MAX_STALENESS_WEIGHT = 2.0
SAMPLER_GAP = ("rollout_kl", "rollout_prob_error")
"""These compare equal weights, so in a run ahead they count only fresh tokens."""


TokenLosses = tuple[Tensor, dict[str, Tensor]]
"""The loss of each token, and further values for each that become metrics."""


def batch_loss(
    algorithm: Algorithm, config: RunConfig, scorer: TokenScorer, batch: MicroBatch
) -> tuple[Tensor, dict[str, Tensor]]:
    """This micro-batch's share of the loss, and values per token for the metrics."""
    metrics: dict[str, Tensor]
    if algorithm == "sft":
        scores = scorer.score(batch)
        loss_T, metrics = -scores.logprobs_T, {}
    elif algorithm == "grpo":
        scores = scorer.score(batch, entropy if config.grpo.entropy_coef else None)
        loss_T, metrics = grpo_loss(scores, batch, config.grpo)
    else:
        assert batch.teacher
        is_forward = config.opd.loss == "forward_kl"
        scores = scorer.score(batch, partial(forward_kl, batch.teacher) if is_forward else None)
        loss_T, metrics = opd_loss(scores, batch, batch.teacher)
    if batch.sampler_logprobs_T is not None and batch.old_logprobs_T is None:
        metrics |= _sampler_gap(scores.raw_logprobs_T - batch.sampler_logprobs_T)
        if batch.fresh_T is not None:
            metrics["stale_kl"] = metrics["rollout_kl"]
    if batch.fresh_T is not None:
        temperature = config.rollout.temperature if algorithm == "grpo" else 1.0
        loss_T = loss_T * staleness_weights(scores, batch, temperature)
    return (loss_T * batch.weights_T).sum(), metrics


@torch.no_grad()
def staleness_weights(scores: TokenScores, batch: MicroBatch, temperature: float) -> Tensor:
    """How much likelier each token is at the start of this step than when it was sampled."""
    assert batch.sampler_logprobs_T is not None
    log_ratio_T = (scores.raw_logprobs_T - batch.sampler_logprobs_T) / temperature
    if batch.old_logprobs_T is not None:
        # What this step's earlier updates changed is already in the clipped ratio.
        log_ratio_T = log_ratio_T - (scores.logprobs_T - batch.old_logprobs_T)
    return log_ratio_T.exp().clamp(max=MAX_STALENESS_WEIGHT)


def grpo_loss(scores: TokenScores, batch: MicroBatch, config: GrpoConfig) -> TokenLosses:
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
    if scores.statistic_T is not None:
        loss_T = loss_T - config.entropy_coef * scores.statistic_T
    return loss_T, metrics


def opd_loss(scores: TokenScores, batch: MicroBatch, teacher: TeacherTargets) -> TokenLosses:
    logprobs_T, spans_T = scores.logprobs_T, teacher.spans_T
    zeros_P, is_scored_T = torch.zeros_like(teacher.logprobs_P), spans_T > 0
    gap_P = zeros_P.index_add(0, spans_T, logprobs_T.detach()) - teacher.logprobs_P
    gap_T = gap_P[spans_T] * is_scored_T
    kl_T = gap_T / zeros_P.index_add(0, spans_T, torch.ones_like(gap_T))[spans_T]
    # Worth 0, with the slope of the log-probability: what a policy gradient multiplies.
    slope_T = logprobs_T - logprobs_T.detach()
    if scores.statistic_T is None:
        loss_T = kl_T + gap_T.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO) * slope_T
    else:
        loss_T = scores.statistic_T * is_scored_T
    metrics = {"teacher_kl": kl_T, "teacher_coverage": is_scored_T.float(), "entropy": -logprobs_T}
    return loss_T - batch.advantages_T * slope_T, metrics


def entropy(logprobs_TV: Tensor, _: slice) -> Tensor:
    return -(logprobs_TV.exp() * logprobs_TV).sum(-1)


def forward_kl(teacher: TeacherTargets, logprobs_TV: Tensor, tokens: slice) -> Tensor:
    """Over the teacher's likeliest tokens, and all the rest as one more outcome.

    Without that last outcome, a student equal to its teacher would still be pushed to change.
    """
    assert teacher.top_tokens_TK is not None and teacher.top_logprobs_TK is not None
    ids_TK, theirs_TK = teacher.top_tokens_TK[tokens], teacher.top_logprobs_TK[tokens].exp()
    ours_TK = logprobs_TV.gather(-1, ids_TK)
    their_rest_T = (1 - theirs_TK.sum(-1)).clamp(min=0)
    our_rest_T = (1 - (ours_TK.exp() * (theirs_TK > 0)).sum(-1)).clamp(min=SMALLEST_REST)
    listed_T = (theirs_TK.xlogy(theirs_TK) - theirs_TK * ours_TK).sum(-1)
    return listed_T + their_rest_T.xlogy(their_rest_T) - their_rest_T * our_rest_T.log()


def _sampler_gap(log_ratio_T: Tensor) -> dict[str, Tensor]:
    """How far the sampler's probabilities are from the trainer's, at the same weights."""
    gap_T = log_ratio_T.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return {"rollout_kl": k3(gap_T), "rollout_prob_error": gap_T.abs().exp()}


def k3(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(p || q), never negative, from log q - log p at samples of p."""
    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
