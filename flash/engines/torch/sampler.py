"""Batched sampling with a KV cache."""

from collections.abc import Iterator, Sequence
from math import log
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flash.data.chat import Chat
from flash.data.images import Image
from flash.engines.interface import Finished, Generated, Sampling
from flash.models.adapted import LanguageModel
from flash.models.tower import ImageSequence

Prompt = tuple[tuple[int, ...], tuple[Image, ...]]


class TorchSampler:
    """Not transformers' generate(), which mixes in the model's own sampling defaults, reads each
    prompt once per completion, and keeps computing rows that have ended."""

    def __init__(self, model: LanguageModel, chat: Chat, slots: int, seed: int = 0) -> None:
        self._model, self._chat, self._slots = model, chat, slots
        self._vocab_size = len(chat.tokenizer)
        self._seed, self._random = seed, torch.Generator(model.device)

    @torch.no_grad()
    def generate(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        finished: Finished | None = None,
        images: Sequence[tuple[Image, ...]] | None = None,
    ) -> list[Generated]:
        whole = list(zip(map(tuple, prompts), images or [()] * len(prompts), strict=True))
        self._random.manual_seed(self._seed + sampling.seed)
        self._model.set_training(False)
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        outputs = [Generated([], []) for _ in prompts]
        with self._model.autocast():
            for start in range(0, len(prompts), self._slots):
                batch = by_length[start : start + self._slots]
                live = [outputs[index] for index in batch]
                for row in self._fill(live, [whole[index] for index in batch], sampling):
                    if finished:
                        finished(batch[row], live[row])
        return outputs

    def _fill(
        self, live: list[Generated], prompts: list[Prompt], sampling: Sampling
    ) -> Iterator[int]:
        """Gives the place of each completion as it ends."""
        places = list(range(len(live)))
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        logits_RV, cache, mask_RW, positions_R = self._prefill(list(distinct))
        rows_R = self._tensor([distinct[prompt] for prompt in prompts])
        logits_RV, mask_RW, positions_R = logits_RV[rows_R], mask_RW[rows_R], positions_R[rows_R]
        cache.reorder_cache(rows_R)
        while True:
            tokens_R = pick_tokens(logits_RV, sampling, self._random)
            logprobs_R = logits_RV.log_softmax(-1).gather(-1, tokens_R[:, None])[:, 0]
            for output, token, logprob in zip(
                live, tokens_R.tolist(), logprobs_R.tolist(), strict=True
            ):
                output.tokens.append(token)
                output.logprobs.append(logprob)
            going = [row for row, output in enumerate(live) if not self._is_over(output, sampling)]
            still_going = [places[row] for row in going]
            yield from sorted(set(places).difference(still_going))
            places = still_going
            if not going:
                return
            if len(going) < len(live):
                live, rows_R = [live[row] for row in going], self._tensor(going)
                tokens_R, mask_RW = tokens_R[rows_R], mask_RW[rows_R]
                positions_R = positions_R[rows_R]
                cache.reorder_cache(rows_R)
            mask_RW = torch.nn.functional.pad(mask_RW, (0, 1), value=1)
            positions_R = positions_R + 1
            logits_RV, cache = self._forward(
                tokens_R[:, None], mask_RW, positions_R[:, None], cache
            )

    def _prefill(self, prompts: list[Prompt]) -> tuple[Tensor, Any, Tensor, Tensor]:
        """The logits, the cache, the mask, and each row's highest position."""
        width, tower = max(len(tokens) for tokens, _ in prompts), self._model.tower
        tokens_RW = self._tensor([(0,) * (width - len(p)) + p for p, _ in prompts])
        mask_RW = self._tensor([[0] * (width - len(p)) + [1] * len(p) for p, _ in prompts])
        shown = [
            ImageSequence(
                np.array(tokens), images, row * width + np.arange(width - len(tokens), width)
            )
            for row, (tokens, images) in enumerate(prompts)
            if images
        ]
        positions = (mask_RW.cumsum(-1) - 1).clamp(min=0)
        highest_R = positions[:, -1]
        if (positions_ARW := tower.positions(shown, positions)) is not None:
            positions, highest_R = positions_ARW, positions_ARW.amax((0, 2))
        with tower.showing(shown):
            return *self._forward(tokens_RW, mask_RW, positions, None), mask_RW, highest_R

    def _forward(
        self, tokens_RW: Tensor, mask_RW: Tensor, positions: Tensor, cache: Any
    ) -> tuple[Tensor, Any]:
        output = self._model.module(
            input_ids=tokens_RW,
            attention_mask=mask_RW,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1, : self._vocab_size].float(), output.past_key_values

    def _is_over(self, output: Generated, sampling: Sampling) -> bool:
        if output.tokens[-1] in sampling.end_tokens or len(output.tokens) >= sampling.max_tokens:
            return True
        return self._chat.ends_at_stop(output.tokens, sampling.stop)

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.device)


def pick_tokens(logits_RV: Tensor, sampling: Sampling, random: torch.Generator) -> Tensor:
    """Temperature, then min-p, top-k and top-p: the order vLLM uses."""
    if sampling.temperature == 0:
        return logits_RV.argmax(-1)
    logits_RV = logits_RV / sampling.temperature
    if sampling.min_p:
        floor_R1 = logits_RV.amax(-1, keepdim=True) + log(sampling.min_p)
        logits_RV = logits_RV.masked_fill(logits_RV < floor_R1, -torch.inf)
    if sampling.top_k is None and sampling.top_p == 1:
        return _draw(logits_RV.softmax(-1), random)
    logits_RK, tokens_RK = logits_RV.topk(min(sampling.top_k or 1 << 31, logits_RV.shape[-1]))
    probs_RK = logits_RK.softmax(-1)
    if sampling.top_p < 1:
        probs_RK = probs_RK * (probs_RK.cumsum(-1) - probs_RK < sampling.top_p)
    return tokens_RK.gather(-1, _draw(probs_RK, random)[:, None])[:, 0]


def _draw(probs_RV: Tensor, random: torch.Generator) -> Tensor:
    if probs_RV.device.type != "cpu":
        return torch.multinomial(probs_RV, 1, generator=random)[:, 0]
    # multinomial draws a number for every token of the vocabulary, which a CPU is slow at.
    totals_RV = probs_RV.cumsum(-1, dtype=torch.float64)
    marks_R1 = torch.rand(len(probs_RV), 1, generator=random, dtype=torch.float64)
    tokens_R = torch.searchsorted(totals_RV, marks_R1 * totals_RV[:, -1:], right=True)[:, 0]
    # Only probabilities that are not finite end up past the last token, and a guard reports those.
    return tokens_R.clamp(max=probs_RV.shape[-1] - 1)
