"""vLLM's worker, with what an uncompiled model would otherwise lack."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from flash.engines.vllm import tuning
from flash.engines.vllm.decoding.layers import fuse_decoding
from flash.engines.vllm.lora_buffers import CONFIG_KEY, LoraBuffers
from flash.engines.vllm.model_arguments import FUSES_DECODING, SHARES_WEIGHTS
from flash.engines.vllm.slots import TokenSlots
from flash.engines.vllm.strides import sample_stride
from flash.models.lora import AdapterLayout
from flash.runs.events import EVENTS_VARIABLE, Events


class TunedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        """This comes before the graphs are captured."""
        super().load_model(**options)
        config, model = self.vllm_config, self.get_model()
        tuning.warm_up_plain_sampling()
        if config.model_config.hf_config.model_type.startswith("qwen3_5"):
            tuning.skip_delta_autotuning()
        if config.lora_config or config.compilation_config.mode:
            return
        tuning.widen_logprob_kernel()
        tuning.skip_token_ranks()
        tuning.compute_logits_in_fp32(model)
        tuning.fuse_qk_norm_rope(model)
        tuning.fuse_offset_norms(model)
        layout = config.additional_config.get(CONFIG_KEY)
        if self._fuses and (problem := fuse_decoding(model, bool(layout))):
            message = f"Generation is slower than planned: with engine.fused_decoding, {problem}."
            Events(Path(os.environ[EVENTS_VARIABLE])).warn("decoding", message)
        if layout:
            dtype, slots = config.model_config.dtype, None
            if layout["slots"] > 1:
                tokens = config.scheduler_config.max_num_batched_tokens
                slots = TokenSlots(layout["slots"], tokens, self.device)
                slots.follow(self.model_runner)
            self.lora_buffers = LoraBuffers(model, AdapterLayout(**layout), dtype, slots)

    @property
    def _fuses(self) -> bool:
        is_whole = self.vllm_config.parallel_config.world_size == 1
        return is_whole and bool(self.vllm_config.additional_config.get(FUSES_DECODING))

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        """Weights that the trainer reads stay out of the pool that sleep releases."""
        is_shared = tag == "weights" and self.vllm_config.additional_config.get(SHARES_WEIGHTS)
        return nullcontext() if is_shared else super()._maybe_get_memory_pool_context(tag)

    def sleep(self, level: int = 1) -> None:
        try:
            super().sleep(level)
        except AssertionError as error:
            # It is asleep by then. vLLM compares the whole card's memory, which others also use.
            if "Memory usage increased" not in str(error):
                raise

    def execute_model(self, batch: Any) -> Any:
        self._stride = getattr(batch, "stride", 1)
        return super().execute_model(batch)

    def sample_tokens(self, grammar: Any) -> Any:
        if self._stride > 1:
            return sample_stride(self.model_runner, self._stride, self._fuses)
        return super().sample_tokens(grammar)
