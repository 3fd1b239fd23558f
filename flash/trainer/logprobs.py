"""Log-probabilities of the trained tokens, without ever holding a whole batch's logits."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash.errors import RunError
from flash.models.adapted import LanguageModel
from flash.plan.memory import FUSED_LOGITS_PER_CHUNK, LOGITS_PER_CHUNK
from flash.trainer.micro_batches import MicroBatch

# Finite, so that an entropy's 0 x log 0 is 0.
NEVER = -1e4

Statistic = Callable[[Tensor, slice], Tensor]
"""A further value for each token, from the whole distributions of a slice of the tokens."""


@dataclass(frozen=True)
class TokenScores:
    logprobs_T: Tensor
    """At the sampling temperature."""
    raw_logprobs_T: Tensor
    """At temperature 1, as the sampler reports them. No gradient."""
    statistic_T: Tensor | None


class TokenScorer:
    def __init__(self, model: LanguageModel, vocab_size: int, temperature: float) -> None:
        self._model, self._vocab_size, self._temperature = model, vocab_size, temperature
        self._head = model.module.get_output_embeddings()
        config = model.module.config.get_text_config()
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scale = getattr(config, "logit_scale", None) or 1.0
        self._scale /= getattr(config, "logits_scaling", None) or 1.0
        self._head_is_checked = False
        self._head_is_plain = not self._cap and self._scale == 1 and self._head.bias is None
        self.is_fused = False

    def score(self, batch: MicroBatch, statistic: Statistic | None = None) -> TokenScores:
        hidden_TH = self.hidden_states(batch).index_select(0, batch.sources_T)
        if self.is_fused and self._head_is_plain and statistic is None:
            score_chunk, logits = self._score_fused_chunk, FUSED_LOGITS_PER_CHUNK
        else:
            score_chunk, logits = partial(self._score_chunk, statistic=statistic), LOGITS_PER_CHUNK
        size = max(1, logits // self._head.weight.shape[0])
        chunks = [
            score_chunk(piece_TH, batch, slice(index * size, (index + 1) * size))
            for index, piece_TH in enumerate(hidden_TH.split(size))
        ]
        columns = ([getattr(chunk, f.name) for chunk in chunks] for f in fields(TokenScores))
        joined: list[Any] = [None if c[0] is None else torch.cat(c) for c in columns]
        return TokenScores(*joined)

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        tower = self._model.tower
        inputs: dict[str, Any] = {"input_ids": batch.tokens_RW}
        if batch.packing:
            inputs |= {"position_ids": batch.positions_RW, "packing": batch.packing}
        if (positions_ARW := tower.positions(batch.shown, batch.positions_RW)) is not None:
            inputs["position_ids"] = positions_ARW
        with tower.showing(batch.shown):
            return self.before_head(inputs)

    def before_head(self, inputs: dict[str, Any]) -> Tensor:
        """What the output head would get at every position. The head itself gets only the last."""
        captured = []

        def intercept(_: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
            captured.append(inputs[0])
            return (inputs[0][:, -1:].detach(),)

        with self._head.register_forward_pre_hook(intercept), self._model.autocast():
            output = self._model.module(**inputs, use_cache=False)
        if not self._head_is_checked:
            self._check_head(captured, output.logits)
        return captured[0].flatten(0, 1)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden.to(self._head.weight.dtype))
        if self._scale != 1:
            logits = logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def _score_chunk(
        self, hidden_TH: Tensor, batch: MicroBatch, tokens: slice, statistic: Statistic | None
    ) -> TokenScores:
        """The head is frozen, so a token's score depends on its own hidden state alone.

        Its slope is therefore taken now, while the logits exist, and they need not be kept.
        """
        leaf_TH = hidden_TH.detach().requires_grad_(hidden_TH.requires_grad)

        def attached(values_T: Tensor) -> Tensor:
            if not values_T.requires_grad:
                return values_T
            (slope_TH,) = torch.autograd.grad(
                values_T.sum(), leaf_TH, retain_graph=statistic is not None
            )
            return _with_slope(values_T.detach(), hidden_TH, slope_TH)

        def chosen(values_TV: Tensor) -> Tensor:
            return values_TV.gather(-1, batch.targets_T[tokens, None])[:, 0]

        logits_TV = self._logits(leaf_TH)
        # Through .data, to spare autograd a copy: these ids have no probability, so no slope.
        logits_TV.data[:, self._vocab_size :] = NEVER
        scaled_TV = logits_TV if self._temperature == 1 else logits_TV.float() / self._temperature
        logprobs_TV = scaled_TV.log_softmax(-1, dtype=torch.float32)
        logprobs_T = attached(chosen(logprobs_TV))
        raw_T = logprobs_T.detach()
        if self._temperature != 1:
            raw_T = chosen(logits_TV.detach().log_softmax(-1, dtype=torch.float32))
        statistic_T = attached(statistic(logprobs_TV, tokens)) if statistic else None
        return TokenScores(logprobs_T, raw_T, statistic_T)

    def _score_fused_chunk(
        self, hidden_TH: Tensor, batch: MicroBatch, tokens: slice
    ) -> TokenScores:
        from flash.models.fused.operations import choose_tokens

        logprobs_T, raw_T, slope_TH = choose_tokens(
            hidden_TH,
            self._head.weight,
            batch.targets_T[tokens],
            self._vocab_size,
            self._temperature,
        )
        if slope_TH is not None:
            logprobs_T = _with_slope(logprobs_T, hidden_TH, slope_TH)
        return TokenScores(logprobs_T, raw_T, None)

    @torch.no_grad()
    def _check_head(self, captured: list[Tensor], logits: Tensor) -> None:
        ours = self._logits(captured[0][:, -1:]).float() if len(captured) == 1 else None
        if ours is None or not torch.allclose(ours, logits.float(), 0.02, 0.02, equal_nan=True):
            raise RunError(
                f"{type(self._model.module).__name__} changes its logits in a way that Flash "
                "does not reproduce, so its loss would be wrong. Choose another model."
            )
        self._head_is_checked = True


def _with_slope(values_T: Tensor, hidden_TH: Tensor, slope_TH: Tensor) -> Tensor:
    return values_T + ((hidden_TH - hidden_TH.detach()).float() * slope_TH).sum(-1)
