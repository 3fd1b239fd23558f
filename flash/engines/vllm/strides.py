"""Decodes several tokens for each call of vLLM's scheduler.

A small model's token takes the GPU less time than vLLM's Python takes to schedule it. Tokens made
after a completion's end are dropped by vLLM's own check for stops.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config.compilation import CUDAGraphMode
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from flash.engines.vllm.decoding.sampling import draw
from flash.engines.vllm.refills import RefillingScheduler

Sample = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From the hidden states, each request's token and its log-probability."""


class StridingScheduler(RefillingScheduler):
    num_lookahead_tokens: int
    _stride = 1

    def set_stride(self, tokens: int) -> None:
        self._stride, self.num_lookahead_tokens = tokens, tokens - 1

    def schedule(self, *arguments: Any) -> Any:
        batch = super().schedule(*arguments)
        requests = [self.requests[name] for name in batch.num_scheduled_tokens]
        if self._stride == 1 or batch.total_num_scheduled_tokens != len(requests):
            return batch
        if not requests or any(request.is_prefill_chunk for request in requests):
            return batch
        room = self.max_model_len - 1 - max(request.num_computed_tokens for request in requests)
        further = max(0, min(self._stride - 1, room, max(map(_tokens_left, requests))))
        for request in requests:
            request.num_computed_tokens += further
            request.num_output_placeholders += further
            if _tokens_left(request) <= 0:
                # Its last token is on the way. vLLM would schedule it once more.
                request.next_decode_eligible_step = sys.maxsize
        batch.stride = 1 + further
        return batch


def _tokens_left(request: Any) -> int:
    return int(request.num_prompt_tokens + request.max_tokens - 1 - request.num_computed_tokens)


def can_stride(runner: Any) -> bool:
    """Whether a further token needs nothing but new positions and a replay of the same graph."""
    state: Any = getattr(runner, "model_state", None)
    if type(state) is not DefaultModelState or state.rope_state is not None:
        return False
    if runner.lora_config or runner.supports_mm_inputs or runner.speculator or runner.use_dcp:
        return False
    sizes = range(1, runner.max_num_reqs + 1)
    return all(_graph_for(runner, size).cg_mode == CUDAGraphMode.FULL for size in sizes)


def _graph_for(runner: Any, sequences: int) -> Any:
    return runner.cudagraph_manager.dispatch(sequences, sequences, 1, 0)


@torch.inference_mode()
def sample_stride(runner: Any, stride: int, is_fused: bool) -> Any:
    """Takes the place of the runner's `sample_tokens`, after the stride's first forward pass."""
    state, runner.execute_model_state = runner.execute_model_state, None
    batch, hidden, samples = state.input_batch, state.hidden_states, []
    graph, tables = _graph_for(runner, batch.num_reqs), runner.prepare_attn(batch)[0]
    sample = _sampler(runner, batch, is_fused)
    # Every request is past its prompt, and none has drafts to reject.
    ones_R = batch.seq_lens.new_ones(batch.num_reqs)
    counts = ones_R, torch.zeros_like(ones_R)
    for index in range(stride):
        if index:
            _advance(runner, batch, tables)
            hidden = runner.cudagraph_manager.run_fullgraph(graph)
        samples.append(sample(hidden))
        tokens_R1 = samples[-1][0][:, None]
        runner.postprocess_sampled(batch.idx_mapping, tokens_R1, *counts, batch.query_start_loc)
    places = {name: index for index, name in enumerate(batch.req_ids)}
    joined = _by_request(samples, ones_R)
    streams = (runner.main_stream, runner.output_copy_stream)
    return AsyncOutput(
        ModelRunnerOutput(batch.req_ids, places), joined, joined.num_sampled, *streams
    )


def _sampler(runner: Any, batch: Any, is_fused: bool) -> Sample:
    """Flash's requests have no penalties or biases, so only a cut of the tail needs vLLM's own."""
    states, rows = runner.sampler.sampling_states, batch.idx_mapping_np
    cuts = (states.top_k.np < states.vocab_size) | (states.top_p.np < 1) | (states.min_p.np > 0)

    def by_vllm(hidden: Tensor) -> tuple[Tensor, Tensor]:
        sample = runner.sample(hidden, batch, None)[0]
        return sample.sampled_token_ids[:, 0], sample.logprobs_tensors.logprobs[:, 0]

    if not is_fused or cuts[rows].any() or runner.sampler.logprobs_mode != "raw_logprobs":
        return by_vllm
    temperatures, seeds = (one.gpu[batch.idx_mapping] for one in (states.temperature, states.seeds))
    logits = runner.model.compute_logits
    return lambda hidden: draw(logits(hidden[: len(rows)]), temperatures, seeds, batch.positions)


def _advance(runner: Any, batch: Any, tables: Any) -> None:
    """Moves the graph's inputs on by one token. The scheduler has already given the blocks."""
    states, buffers = runner.req_states, runner.input_buffers
    rows, starts = batch.idx_mapping, batch.query_start_loc
    prepare_pos_seq_lens(
        rows, starts, states.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens
    )
    combine_sampled_and_draft_tokens(
        *(buffers.input_ids, rows, states.last_sampled_tokens, starts, batch.seq_lens),
        *(states.prefill_len.gpu, states.draft_tokens, batch.cu_num_logits, batch.num_reqs),
    )
    batch.seq_lens_cpu_upper_bound[: batch.num_reqs] += 1
    slots = runner.block_tables.compute_slot_mappings(
        rows, starts, batch.positions, batch.num_tokens_after_padding
    )
    runner.model_state.prepare_attn(
        batch, CUDAGraphMode.FULL, tables, slots, runner.attn_groups, runner.kv_cache_config
    )


def _by_request(samples: list[tuple[Tensor, Tensor]], ones_R: Tensor) -> Any:
    tokens_RS, logprobs_RS = (torch.stack(column, 1) for column in zip(*samples, strict=True))
    ends = list(range(0, tokens_RS.numel() + 1, len(samples)))
    ranks = tokens_RS.new_zeros(ends[-1])  # Never read.
    logprobs = LogprobsTensors(tokens_RS.view(-1, 1), logprobs_RS.view(-1, 1), ranks, ends)
    return SamplerOutput(tokens_RS, logprobs, None, ones_R * len(samples))
