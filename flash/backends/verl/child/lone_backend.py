"""One GPU: verl's worker and vLLM's engine live in the child itself, and Ray is never started."""

import time
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from verl.utils.device import get_torch_device

from flash.backends.verl.child.config import load_config
from flash.backends.verl.child.waves import waves
from flash.backends.verl.child.worker import LoraWorker
from flash.data.chat import Chat
from flash.errors import RunError
from flash.models.merge import Merger
from flash.runs.events import Events
from flash.teachers.scoring import Request, Scored
from flash.training.backend import Generated, Sampling, TrainSequence
from flash.training.job import Job


class LoneBackend:
    def __init__(self, job: Job, events: Events, chat: Chat) -> None:
        config = load_config(job).actor_rollout_ref
        self._job, self._chat, self._engine_is_awake = job, chat, True
        events.phase("loading the trainer")
        self._worker = LoraWorker(config, job)
        self._worker.init_model()
        get_torch_device().empty_cache()
        events.phase("loading vLLM")
        self._server = self._start_server(config)
        self._merger = Merger(self._worker.engine.module, job.config.train.seed)
        events.phase("trying the largest pass")
        self._set_engine_awake(False)
        self._worker.rehearse()
        self._sync()
        if self._server.merges:
            self._check_names()

    def generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Generated]:
        def has_stopped(tokens: list[int]) -> bool:
            tails = ((stop, tokens[-len(stop.encode()) - 1 :]) for stop in sampling.stop)
            return any(stop in self._chat.decode(tail) for stop, tail in tails)

        self._set_engine_awake(True)
        return [
            generated
            for wave in waves(self._job, prompts)
            for generated in self._server.complete(wave, sampling, has_stopped)
        ]

    def update(self, batches: list[list[TrainSequence]], learning_rate: float) -> dict[str, float]:
        self._set_engine_awake(False)
        metrics: dict[str, float] = self._worker.update(batches, learning_rate)
        started = time.perf_counter()
        self._sync()
        return metrics | {"sync_seconds": time.perf_counter() - started}

    def score(self, requests: list[Request], top_k: int) -> list[Scored | None]:
        self._set_engine_awake(False)
        scored: list[Scored | None] = self._worker.score(requests, top_k)
        return scored

    def save(self, folder: Path) -> None:
        self._worker.save(folder)

    def _start_server(self, config: DictConfig) -> Any:
        from flash.backends.verl.child.lone_server import LoneServer

        return LoneServer(config.rollout, self._worker.engine.model_config)

    def _set_engine_awake(self, awake: bool) -> None:
        """In sleep mode, the engine and the trainer's passes take turns with the memory."""
        if self._job.plan["engine_mode"] == "sleep" and awake != self._engine_is_awake:
            get_torch_device().empty_cache()
            self._server.set_awake(awake)
            self._engine_is_awake = awake

    def _sync(self) -> None:
        self._set_engine_awake(True)
        if self._server.merges:
            self._server.load_merged(self._merger.weights())
            get_torch_device().synchronize()
        else:
            self._worker.export_adapter(self._job.scratch / "adapter")
            self._server.load_folder(str(self._job.scratch / "adapter"))

    def _check_names(self) -> None:
        """vLLM passes over a weight that it has no place for. One of each kind is tried alone."""
        for name in {name.split(".")[-2]: name for name in self._merger.names}.values():
            if not self._server.load_merged(self._merger.weights([name])):
                raise RunError(
                    f"vLLM has no place for {name}, and would sample without the adapter there. "
                    "Set engine.merge_adapter=false."
                )
