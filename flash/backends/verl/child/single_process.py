"""One GPU: verl's worker and vLLM's engine live in the child itself, and Ray is never started."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from omegaconf import DictConfig
from torch import nn
from verl.utils.device import get_device_name, get_torch_device

from flash.backends.colocated import ColocatedBackend
from flash.backends.verl.child.config import buffer_layout, load_config
from flash.backends.verl.child.streams import give_decoding_priority
from flash.backends.verl.child.worker import LoraWorker
from flash.backends.verl.reuse import engine_settings, trainer_settings
from flash.data.chat import Chat
from flash.data.images import Image
from flash.engines.interface import Finished, Generated, Sampling, WeightSync
from flash.engines.weight_sync import (
    AdapterWeightSync,
    DirectWeightSync,
    MergedWeightSync,
    SharedWeightSync,
)
from flash.models.lora import AdapterLayout
from flash.models.merge import Merger
from flash.models.process_cache import file_stamps, process_cache
from flash.models.shared import SharedBase
from flash.runs.events import Events
from flash.runs.heartbeat import Heartbeat
from flash.runs.job import Job

if TYPE_CHECKING:
    from flash.engines.vllm.in_process import InProcessEngine


class SingleProcessBackend(ColocatedBackend):
    def __init__(self, job: Job, events: Events, chat: Chat) -> None:
        load = _load_once if job.plan.engine.share_weights else _load_twice
        worker, server, base = load(job, events)
        self._server, self._chat = server, chat
        self.accumulate, self.scale_gradient = worker.accumulate, worker.scale_gradient
        weights: WeightSync
        if server.merges:
            merger = Merger(worker.engine.module, job.config.train.seed)
            weights = MergedWeightSync(merger, server.load_merged)
            weights = SharedWeightSync(base, weights) if base else weights
        elif server.layout:
            weights = DirectWeightSync(worker.engine.model.weights, server.load_tensors)
        else:
            folder = job.scratch / "adapter"
            weights = AdapterWeightSync(folder, worker.export_adapter, server.load_folder)
        super().__init__(job, events, worker, _Engine(server, chat, base), weights)

    def stream(self) -> "InProcessStream":
        return InProcessStream(self._server, self._chat, partial(self._set_awake, True))


Loaded = tuple[LoraWorker, "InProcessEngine", SharedBase | None]


def start_worker(job: Job) -> LoraWorker:
    worker = LoraWorker(load_config(job).actor_rollout_ref, job)
    worker.init_model()
    return worker


def _load_twice(job: Job, events: Events) -> Loaded:
    events.phase("loading the trainer")
    settings = trainer_settings(job.overrides), file_stamps(job.model_folder)
    load = partial(start_worker, job)
    worker = process_cache.get("verl's worker", settings, load, LoraWorker.release)
    if worker.is_released:
        worker.take(job)
    get_torch_device().empty_cache()
    events.phase("loading vLLM")
    return worker, start_engine(job, worker.config.rollout, worker.engine.model_config), None


def _load_once(job: Job, events: Events) -> Loaded:
    """vLLM starts part-way through the trainer's loading, so that the GPU never holds both."""
    loaded: list[tuple[InProcessEngine, SharedBase]] = []
    config = load_config(job).actor_rollout_ref

    def share(on_host: nn.Module) -> None:
        events.phase("loading vLLM")
        server = start_engine(job, config.rollout, worker.engine.model_config)
        server.set_awake(False)
        events.phase("loading the trainer")
        loaded.append((server, SharedBase(on_host, server.model)))

    events.phase("loading the trainer")
    worker = LoraWorker(config, job, share)
    worker.init_model()
    ((server, base),) = loaded
    # vLLM collects garbage at every sleep, and would walk through both models each time.
    gc.collect()
    gc.freeze()
    get_torch_device().empty_cache()
    server.set_awake(True)
    return worker, server, base


def load_engine(
    job: Job,
    rollout: DictConfig,
    model: DictConfig,
    layout: AdapterLayout | None,
    may_overlap: bool,
) -> "InProcessEngine":
    from flash.engines.vllm.in_process import InProcessEngine

    if may_overlap and get_device_name() == "cuda":
        give_decoding_priority()
    return InProcessEngine(rollout, model, Heartbeat(job.run), layout)


def start_engine(job: Job, rollout: DictConfig, model: DictConfig) -> "InProcessEngine":
    from flash.engines.vllm.in_process import InProcessEngine

    def load() -> InProcessEngine:
        # In a warm worker, a later run may overlap.
        may_overlap = job.plan.engine.overlap_update or process_cache.is_enabled
        return load_engine(job, rollout, model, buffer_layout(job), may_overlap)

    settings = engine_settings(job.overrides, job.plan, job.adapter), file_stamps(job.model_folder)
    server = process_cache.get("engine", settings, load, InProcessEngine.release)
    server.begin_run(Heartbeat(job.run))
    server.set_stride(job.plan.engine.decode_stride)
    return server


@dataclass(frozen=True)
class _Engine:
    server: "InProcessEngine"
    chat: Chat
    base: SharedBase | None = None

    def generate(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        finished: Finished | None = None,
        images: Sequence[tuple[Image, ...]] | None = None,
    ) -> list[Generated]:
        has_stopped = partial(self.chat.ends_at_stop, stops=sampling.stop)
        announce = finished or (lambda *_: None)
        return self.server.complete(prompts, sampling, has_stopped, announce, images)

    def set_awake(self, awake: bool) -> None:
        # The trainer shares this process's allocator.
        get_torch_device().empty_cache()
        self.server.set_awake(awake)
        if self.base and not awake:
            self.base.restore()


class InProcessStream:
    """Turns join and leave the engine's running batch one by one."""

    gathering_seconds = 0.0

    def __init__(self, server: "InProcessEngine", chat: Chat, wake: Callable[[], None]) -> None:
        self._server, self._chat, self._wake = server, chat, wake
        self._is_seeded = False
        self.advance, self.interrupt = server.advance, server.interrupt

    @property
    def is_busy(self) -> bool:
        return self._server.is_busy

    def submit(self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...]) -> str:
        self._wake()
        if not self._is_seeded:
            self._server.reseed(sampling.seed)
            self._is_seeded = True
        has_stopped = partial(self._chat.ends_at_stop, stops=sampling.stop)
        return self._server.submit(prompt, sampling, has_stopped, images)
