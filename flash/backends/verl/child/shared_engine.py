"""Several runs on one GPU: a trainer each over one base, and one engine with a slot for each."""

import gc
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import pad
from verl.utils.device import get_torch_device

from flash.backends.colocated import ColocatedBackend
from flash.backends.shared.dispatcher import Generation
from flash.backends.verl.child.__main__ import SINGLE_RANK
from flash.backends.verl.child.config import buffer_layout
from flash.backends.verl.child.single_process import load_engine, start_worker
from flash.backends.verl.child.worker import LoraWorker
from flash.backends.verl.reuse import trainer_settings
from flash.data.chat import Chat
from flash.data.images import Image
from flash.engines.interface import Finished, Generated, Sampling
from flash.runs.events import EVENTS_VARIABLE, Events
from flash.runs.heartbeat import Heartbeat
from flash.runs.job import Job

if TYPE_CHECKING:
    from flash.engines.vllm.in_process import InProcessEngine


class SharedEngine:
    def __init__(self) -> None:
        self._server: InProcessEngine | None = None
        self._slots: dict[ColocatedBackend, _Slot] = {}
        self._blank_workers: dict[str, LoraWorker] = {}

    def join(self, job: Job, events: Events, chat: Chat) -> ColocatedBackend:
        os.environ.update(SINGLE_RANK | {EVENTS_VARIABLE: str(job.run.events_file)})
        events.phase("loading the trainer")
        worker = self._worker_for(job)
        if self._server is None:
            get_torch_device().empty_cache()
            events.phase("loading vLLM")
            self._server = _start_engine(job, worker)
        number = min(set(range(job.shared_by)) - {slot.number for slot in self._slots.values()})
        slot = _Slot(self._server, number, job, chat, worker)
        backend = _SlotBackend(events, slot)
        self._slots[backend] = slot
        gc.freeze()  # A full collection amid decoding would walk through every trainer's modules.
        return backend

    def leave(self, job: Job) -> None:
        self._slots = {one: slot for one, slot in self._slots.items() if slot.job is not job}

    def generate(self, asked: list[Generation]) -> list[list[Generated]]:
        return _generate([(self._slots[one.backend], one) for one in asked])

    def _worker_for(self, job: Job) -> LoraWorker:
        """verl takes seconds to set a worker up, so an equal one is copied."""
        settings = repr(trainer_settings(job.overrides))
        if blank := self._blank_workers.get(settings):
            (worker := _blank_copy(blank)).take(job)
            return worker
        worker = start_worker(job)
        self._blank_workers[settings] = _blank_copy(worker)
        return worker


def _blank_copy(worker: LoraWorker) -> LoraWorker:
    twin = copy(worker)
    twin.engine = copy(worker.engine)
    twin.release()
    return twin


def _start_engine(job: Job, worker: LoraWorker) -> "InProcessEngine":
    layout = buffer_layout(job)
    assert layout
    layout = replace(layout, rank=job.plan["max_lora_rank"], slots=job.shared_by)
    rollout, model = worker.config.rollout, worker.engine.model_config
    try:
        server = load_engine(job, rollout, model, layout, job.plan.engine.overlap_update)
    except Exception as error:
        # No other run could start it either, and each may yet work alone.
        raise SystemExit("The shared engine did not start.") from error
    server.set_stride(job.plan.engine.decode_stride)
    return server


@dataclass(frozen=True)
class _Slot:
    """One run's view of the engine, which never sleeps."""

    server: "InProcessEngine"
    number: int
    job: Job
    chat: Chat
    worker: LoraWorker

    @torch.no_grad()
    def sync(self) -> None:
        """The slots have one rank and one scale, to which each adapter is padded and scaled."""
        layout, spec = self.server.layout, self.job.adapter
        weights: Mapping[str, torch.Tensor] = self.worker.engine.model.weights
        assert layout
        spare, factor = layout.rank - spec.rank, spec.alpha / spec.rank / layout.scale
        if spare or factor != 1:
            weights = {
                name: pad(w, (0, 0, 0, spare))
                if ".lora_A." in name
                else pad(factor * w, (0, spare))
                for name, w in weights.items()
            }
        self.server.load_tensors(weights, self.number)

    def generate(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        finished: Finished | None = None,
        images: Sequence[tuple[Image, ...]] | None = None,
    ) -> list[Generated]:
        assert not images
        return _generate([(self, Generation(self, prompts, sampling, finished or _unheard))])[0]

    def set_awake(self, awake: bool) -> None:
        raise AssertionError("A shared engine is planned to stay resident.")


class _SlotBackend(ColocatedBackend):
    def __init__(self, events: Events, slot: _Slot) -> None:
        self.accumulate, self.scale_gradient = slot.worker.accumulate, slot.worker.scale_gradient
        super().__init__(slot.job, events, slot.worker, slot, slot)


def _unheard(*_: object) -> None:
    pass


def _generate(asked: list[tuple[_Slot, Generation]]) -> list[list[Generated]]:
    first, places = asked[0][0], {}
    server, outputs = first.server, [[Generated([], []) for _ in one.prompts] for _, one in asked]
    server.begin_run(Heartbeat(first.job.run))
    for (slot, one), own in zip(asked, outputs, strict=True):
        server.reseed(one.sampling.reseeded(slot.number).seed)
        has_stopped = partial(slot.chat.ends_at_stop, stops=one.sampling.stop)
        for index, prompt in enumerate(one.prompts):
            name = server.submit(prompt, one.sampling, has_stopped, slot=slot.number)
            places[name] = one, own, index
    while server.is_busy:
        for name, output in server.advance():
            one, own, index = places[name]
            own[index] = output
            one.finished(index, output)
    return outputs
