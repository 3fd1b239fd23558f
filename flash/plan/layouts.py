"""The search for the fastest layout that fits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil
from typing import TypeVar

from flash.plan import memory, rules
from flash.plan.footprint import Footprint, Layout
from flash.plan.memory import CUDA_PROCESS, largest
from flash.plan.settings import HostMemory, Memory, Setting

T = TypeVar("T")

# Under this, a pass is too small to keep a GPU busy, and checkpointing a larger one is faster.
WORTHWHILE_MICRO_BATCH = 2048
USUAL_SPREAD = 1.2
# What a pass can lose without getting measurably slower for each token.
SPARE_MICRO_BATCH = 0.1


class Problem(Footprint):
    @property
    def why_no_sharing(self) -> str | None:
        return rules.why_no_sharing(self.model, self.is_single_process)

    @property
    def has_quantized_weights(self) -> bool:
        return any(model.is_quantized for model in (self.model, self.load.teacher) if model)

    def solve(self) -> Layout | None:
        return next(iter(self.candidates()), None)

    def candidates(self) -> list[Layout]:
        """The best layout of each kind. Which of these is fastest depends on the card."""
        # Offloading activations costs time and host memory, so it comes only if nothing else fits.
        layouts = list(self.layouts())
        for offloads in (False, True):
            tried = [layout for layout in layouts if layout.offload_activations == offloads]
            kinds = [[layout for layout in tried if not layout.share]]
            shared = [layout for layout in tried if layout.share]
            kinds += [[one for one in shared if one.checkpointing == on] for on in (False, True)]
            if found := [best for kind in kinds if (best := self._best(kind))]:
                return found
        return []

    def _best(self, layouts: list[Layout]) -> Layout | None:
        """The first layout that generates a whole step at once, or else the one that is nearest."""
        fitting = []
        for layout in filter(None, map(self._with_most_slots, layouts)):
            fitting.append(layout)
            if layout.slots == self.wanted_slots(layout):
                break
        best = max(fitting, key=lambda fit: fit.slots / self.wanted_slots(fit), default=None)
        # Slots get the room first, since generation is most of a step.
        return best and self._with_largest_micro_batch(best)

    def with_extra_slots(self, layout: Layout) -> Layout:
        """They never decide the layout, since a step does without them."""
        if self.pins.max_num_seqs or layout.slots < self.wanted_slots(layout):
            return layout
        most = rules.most_useful_slots(self.load, self.gpus // layout.tensor_parallel).value
        slots = largest(
            layout.slots, most, lambda n: bool(self._shrunk_to_fit(replace(layout, slots=n)))
        )
        return self._shrunk_to_fit(replace(layout, slots=slots or layout.slots)) or layout

    def with_spare_prompts(self, layout: Layout) -> Layout:
        """Held-out rows have a prompt each, so the memory that is left goes to those."""
        if self.pins.max_num_seqs:
            return layout  # A retry pins them, and must not spend what it has just freed.
        most = self.cached_sequences(layout) - self.cached_prompts(layout)
        spare = largest(0, most, lambda n: self._fits(replace(layout, spare_prompts=n)))
        return replace(layout, spare_prompts=spare or 0)

    def overlapping(self, layout: Layout) -> Setting[bool]:
        return rules.overlap_update(self.model, self.load, self.is_single_process, layout.sleep)

    def with_overlap(self, layout: Layout) -> Layout:
        """Unless it is pinned, it never decides the layout either."""
        if self.pins.overlap_update is not None or not self.overlapping(layout).value:
            return layout
        return self._shrunk_to_fit(replace(layout, overlap=True)) or layout

    def _shrunk_to_fit(self, layout: Layout) -> Layout | None:
        """The layout with a slightly smaller micro-batch, if that is all it takes to fit."""
        most = layout.micro_batch_tokens
        least = max(self._least_micro_batch(layout), int(most * (1 - SPARE_MICRO_BATCH)))
        tokens = largest(
            min(least, most), most, lambda n: self._fits(replace(layout, micro_batch_tokens=n))
        )
        return replace(layout, micro_batch_tokens=tokens) if tokens else None

    def least_memory(self) -> int:
        return min(self.estimate(layout).peak for layout in self.layouts())

    def least_host_memory(self) -> HostMemory | None:
        """Among the layouts that fit the GPUs."""
        needs = (self.host_estimate(layout) for layout in self.layouts() if self._fits(layout))
        return min(needs, key=lambda need: need.peak, default=None)

    def layouts(self) -> Iterator[Layout]:
        """Every permitted layout at its smallest, fastest first."""
        # An engine stays on one node, where its GPUs have a fast link.
        pins, gpus = self.pins, self.gpus // self.nodes
        sizes = [n for n in range(1, gpus + 1) if rules.splits_evenly(self.model, gpus, n)]
        for size, offload, fp8, shard, sleep, checkpointing, share, offloads in product(
            _unless_pinned(pins.tensor_parallel_size, sizes),
            _unless_pinned(pins.offload_trainer, [False, True]),
            [dtype == "fp8" for dtype in _unless_pinned(pins.kv_cache_dtype, ["auto", "fp8"])],
            _unless_pinned(pins.shard_trainer, [False, True][: self.gpus]),
            [mode == "sleep" for mode in _unless_pinned(pins.engine_mode, ["resident", "sleep"])],
            _unless_pinned(pins.gradient_checkpointing, [False, True]),
            _unless_pinned(pins.share_weights, [False, True]),
            _unless_pinned(pins.offload_activations, [False, True]),
        ):
            choices = (size, offload, fp8, shard, sleep, checkpointing)
            overlap = bool(pins.overlap_update)
            layout = Layout(*choices, pins.max_num_seqs or 1, 0, share, offloads, overlap)
            if self._is_permitted(layout):
                yield replace(layout, micro_batch_tokens=self._least_micro_batch(layout))

    def wanted_slots(self, layout: Layout) -> int:
        replicas = self.gpus // layout.tensor_parallel
        return self.pins.max_num_seqs or rules.max_num_seqs(self.load, replicas).value

    def useful_micro_batch(self) -> int:
        """Past this a pass gets no faster per token. Narrow models need more tokens for that."""
        load = self.load
        saturating = min(49_152, max(8192, (1 << 25) // self.model.hidden_size))
        sequences = ceil(load.sequences_per_step / self.gpus)
        step = sequences * load.sequence_tokens
        if load.mean_prompt_tokens and self.model.packable and self.pins.packing is not False:
            # The rare step that is longer than this takes two passes.
            share = memory.SHARED_PROMPT_COST + (1 - memory.SHARED_PROMPT_COST) / load.group_size
            share = share if load.generates else 1  # Otherwise the "prompt" is a whole row.
            usual = load.mean_prompt_tokens * USUAL_SPREAD * share + load.completion_tokens
            step = min(step, ceil(sequences * usual) + load.prompt_tokens)
        return max(load.smallest_pass, min(step, saturating))

    def _is_permitted(self, layout: Layout) -> bool:
        if (layout.shard and self.has_quantized_weights) or (
            layout.tensor_parallel > 1 and self.model.is_quantized
        ):
            return False
        if layout.offload_activations and not layout.checkpointing:
            return False
        if layout.share and (self.why_no_sharing or layout.offload or not layout.sleep):
            return False
        if not self.load.generates:
            return layout.tensor_parallel == 1 and not (
                layout.offload or layout.fp8 or layout.sleep
            )
        pins = self.pins
        needs_it = pins.in_process_engine or pins.merge_adapter or pins.lora_kernels == "flash"
        if needs_it and not self.is_in_process(layout):
            return False
        if layout.fp8 and rules.why_no_fp8(self.gpu):
            return False
        if layout.sleep and (layout.overlap or rules.why_no_sleep(self.model, layout.fp8)):
            return False
        return not layout.offload or (layout.sleep and not layout.shard)

    def _least_micro_batch(self, layout: Layout) -> int:
        if self.pins.micro_batch_tokens:
            return self.pins.micro_batch_tokens
        if layout.checkpointing or self.pins.gradient_checkpointing is not None:
            return self.load.smallest_pass
        worthwhile = max(self.load.smallest_pass, WORTHWHILE_MICRO_BATCH)
        return min(worthwhile, self.useful_micro_batch())

    def _fits(self, layout: Layout) -> bool:
        pins, estimate = self.pins, self.estimate(layout)
        fits = estimate.peak <= estimate.budget
        if not (fits and self.load.generates):
            return fits
        # With the slots pinned too, vLLM queues what the pinned cache cannot hold.
        needed = self.kv_bytes(layout, 1 if pins.max_num_seqs else None)
        return needed <= estimate.parts["kv_cache"] and self._suits_pinned_share(layout, estimate)

    def _suits_pinned_share(self, layout: Layout, estimate: Memory) -> bool:
        """The engine must fit its share, and vLLM starts only if all of that share is free."""
        if self.pins.gpu_memory_utilization is None:
            return True
        engine = self.engine_bytes(layout)
        free = estimate.capacity - self.gpu.used_bytes - (estimate.generation - engine)
        if self.engine_has_own_process(layout):
            free += (not layout.sleep) * estimate.parts["activations"] - CUDA_PROCESS
        return engine <= self.pins.gpu_memory_utilization * estimate.capacity <= free

    def _fits_with_host(self, layout: Layout) -> bool:
        return self._fits(layout) and self.host_estimate(layout).fits

    def _with_most_slots(self, least: Layout) -> Layout | None:
        most = self.wanted_slots(least)
        slots = largest(least.slots, most, lambda n: self._fits_with_host(replace(least, slots=n)))
        return replace(least, slots=slots) if slots else None

    def _with_largest_micro_batch(self, layout: Layout) -> Layout:
        tokens = largest(
            layout.micro_batch_tokens,
            self.pins.micro_batch_tokens or self.useful_micro_batch(),
            lambda n: self._fits_with_host(replace(layout, micro_batch_tokens=n)),
        )
        return replace(layout, micro_batch_tokens=tokens or layout.micro_batch_tokens)


def _unless_pinned(pin: T | None, choices: list[T]) -> list[T]:
    return choices if pin is None else [pin]
