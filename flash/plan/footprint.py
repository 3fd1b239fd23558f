"""The ways a trainer and a vLLM engine can share GPUs, and the memory that each takes."""

from dataclasses import dataclass
from math import ceil

from flash.config.schema import EngineConfig
from flash.hardware.gpus import Gpu
from flash.models.facts import ModelShape
from flash.plan import memory, rules
from flash.plan.facts import Workload
from flash.plan.memory import BF16, CUDA_PROCESS, FP32
from flash.plan.settings import HostMemory, Memory, Setting


@dataclass(frozen=True)
class Layout:
    tensor_parallel: int
    offload: bool
    fp8: bool
    shard: bool
    sleep: bool
    checkpointing: bool
    slots: int = 1
    micro_batch_tokens: int = 0
    share: bool = False
    offload_activations: bool = False
    overlap: bool = False
    spare_prompts: int = 0
    """That the cache holds beyond a step's own."""


@dataclass(frozen=True)
class Footprint:
    model: ModelShape
    load: Workload
    gpu: Gpu
    gpus: int
    pins: EngineConfig
    nodes: int = 1
    host_bytes: int | None = None
    """Each node's memory, where it is known."""
    reward_workers: int = 0

    def in_process(self, layout: Layout) -> Setting[bool]:
        return rules.in_process_engine(self.nodes, layout.tensor_parallel, layout.shard)

    def is_in_process(self, layout: Layout) -> bool:
        return self.in_process(layout).value and self.pins.in_process_engine is not False

    def merging(self, layout: Layout) -> Setting[bool]:
        is_fused = self.pins.fused_layers is not False
        rule = rules.merge_adapter(self.model, self.is_in_process(layout), is_fused)
        is_open = layout.share and rule.value and self.pins.merge_adapter is None
        if is_open and not self._on_the_host(layout, keeps_base=True).fits:
            return Setting(False, "the host has no room for the base that a merge would overwrite")
        return rule

    def merges(self, layout: Layout) -> bool:
        pin = self.pins.merge_adapter
        return self.merging(layout).value if pin is None else pin

    def has_lora_buffers(self, layout: Layout) -> bool:
        is_possible = self.is_in_process(layout) and self.pins.lora_kernels != "vllm"
        return is_possible and not self.merges(layout)

    @property
    def is_single_process(self) -> bool:
        return self.gpus == 1 and self.pins.single_process is not False

    def cached_sequences(self, layout: Layout) -> int:
        share = ceil(self.load.sequences_per_step * layout.tensor_parallel / self.gpus)
        return min(layout.slots, share)

    def cached_prompts(self, layout: Layout) -> int:
        """vLLM's prefix cache holds a group's prompt once."""
        load, sequences = self.load, self.cached_sequences(layout)
        is_cached = rules.prefix_caching(self.model).value and self.pins.prefix_caching is not False
        if not (is_cached and load.groups_share_prompts and self.is_in_process(layout)):
            return sequences
        # The slots can begin and end within a group.
        return min(sequences, ceil(sequences / load.group_size) + 1 + layout.spare_prompts)

    def kv_bytes(self, layout: Layout, sequences: int | None = None) -> int:
        """One GPU's part of the cache that these sequences need at full length."""
        model, load, width = self.model, self.load, 1 if layout.fp8 else BF16
        sequences = sequences or self.cached_sequences(layout)
        whole = memory.kv_cache(model, load.sequence_tokens, sequences, layout.slots, width)
        if (prompts := self.cached_prompts(layout)) < sequences:
            whole = min(whole, memory.shared_kv_cache(model, load, prompts, sequences, width))
        longest = memory.kv_cache(model, self.pins.max_model_len or 0, 1, layout.slots, width)
        whole = max(whole, longest)
        return ceil(whole / min(layout.tensor_parallel, model.kv_heads))

    def engine_bytes(self, layout: Layout) -> int:
        context = self.engine_has_own_process(layout) * CUDA_PROCESS
        return context + sum(self._engine_parts(layout).values())

    def estimate(self, layout: Layout) -> Memory:
        model, load, frozen = self.model, self.load, self._frozen_weights(layout)
        tokens, fused = layout.micro_batch_tokens, self.pins.fused_layers is not False
        passes = memory.pass_memory(
            model,
            load,
            tokens,
            layout.checkpointing,
            fused=fused,
            offloading=layout.offload_activations,
            has_kernel=True,
            packing=model.packable and self.pins.packing is not False,
        )
        parts = (self._engine_parts(layout) if load.generates else {}) | frozen
        parts["adapter_and_optimizer"] = memory.adapter_state(load)
        parts["activations"] = passes
        if load.has_images:
            parts["trainer_images"] = memory.trainer_images(model, load, tokens)
        parts["cuda_contexts"] = (1 + self.engine_has_own_process(layout)) * CUDA_PROCESS
        update = sum(parts.values())
        generation = update if load.generates else 0
        if layout.sleep:
            generation -= passes + layout.offload * sum(frozen.values())
            update -= (not layout.share) * parts["engine_weights"] + parts["kv_cache"]
            generation -= layout.share * FP32 * load.lora_parameters  # The gradients.
        if load.generates and self.is_in_process(layout) and not layout.overlap:
            # One allocator serves both, so each reuses what the other has freed.
            update -= parts["engine_workspace"] - memory.cuda_graphs(layout.slots, self._is_eager)
            generation -= 0 if layout.sleep else passes
        capacity = self.gpu.memory_bytes
        margin = memory.OFFLOADING_MARGIN if layout.offload_activations else memory.MARGIN
        budget = memory.budget(capacity, self.gpu.used_bytes, margin)
        return Memory(capacity, budget, generation, update, parts)

    def host_estimate(self, layout: Layout) -> HostMemory:
        return self._on_the_host(layout, keeps_base=layout.share and self.merges(layout))

    def _on_the_host(self, layout: Layout, keeps_base: bool) -> HostMemory:
        model, load, gpus = self.model, self.load, self.gpus // self.nodes
        engines = self.engine_has_own_process(layout) * gpus // layout.tensor_parallel
        workers = load.generates * (self.pins.agent_loop_workers or self.reward_workers)
        has_ray = load.generates and not self.is_single_process
        parts = {"processes": memory.host_processes(gpus, engines, workers, has_ray)}
        if keeps_base:
            parts["unmerged_weights"] = model.weight_bytes(BF16)
        if layout.offload_activations:
            tokens = gpus * layout.micro_batch_tokens
            parts["offloaded_activations"] = memory.offloaded_activations(model, tokens)
        if layout.sleep and not layout.share:
            weights = self._engine_parts(layout)["engine_weights"]
            parts["sleeping_engine_weights"] = int(memory.PINNED_ROUNDING * weights * gpus)
        if layout.offload:
            frozen = self._frozen_weights(layout)
            parts |= {f"offloaded_{name}": gpus * size for name, size in frozen.items()}
        peak = sum(parts.values())
        if layout.shard and (loading := memory.sharded_loading(model, load)):
            # That copy is gone before an engine first sleeps.
            parts["sharded_loading"] = loading
            peak = max(peak, parts["processes"] + loading)
        return HostMemory(self.host_bytes, peak, parts)

    def engine_has_own_process(self, layout: Layout) -> bool:
        return self.load.generates and not self.is_in_process(layout)

    @property
    def _is_eager(self) -> bool:
        pin = self.pins.enforce_eager
        return rules.enforce_eager(self.gpu).value if pin is None else pin

    def _engine_parts(self, layout: Layout) -> dict[str, int]:
        model, load, pins = self.model, self.load, self.pins
        rank = pins.max_lora_rank or rules.max_lora_rank(load).value
        has_buffers = self.has_lora_buffers(layout)
        beside = 0 if has_buffers or self.merges(layout) else rank
        weights = memory.engine_weights(model, load.lora_parameters * beside // load.lora_rank)
        parts = {
            "engine_weights": weights // layout.tensor_parallel,
            "kv_cache": pins.kv_cache_memory_bytes or self.kv_bytes(layout),
            "engine_workspace": memory.engine_workspace(
                model, layout.slots, self._is_eager, layout.share
            ),
        }
        if has_buffers:
            parts["lora_buffers"] = memory.lora_buffers(load)
        if load.has_images:
            parts["engine_images"] = memory.engine_images(model, load, layout.slots)
        return parts

    def _frozen_weights(self, layout: Layout) -> dict[str, int]:
        own = None if layout.share else self.model
        models = {"trainer_weights": own, "teacher_weights": self.load.teacher}
        return {name: self._weight_bytes(model, layout) for name, model in models.items() if model}

    def _weight_bytes(self, model: ModelShape, layout: Layout) -> int:
        if not layout.shard:
            return model.weight_bytes(BF16)
        # Embeddings, head and a tower in use stay whole, and two layers at a time are gathered.
        whole = 2 * (model.vocab_size * model.hidden_size + model.parameters // model.layers)
        tower = model.tower_parameters
        return BF16 * (whole + tower + (model.parameters - tower) // self.gpus)
