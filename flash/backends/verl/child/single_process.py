"""One GPU: verl's worker and vLLM's engine live in the child itself, and Ray is never started."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from verl.utils.device import get_torch_device

from flash.backends.verl.child.config import load_config
from flash.backends.verl.child.waves import waves
from flash.backends.verl.child.worker import LoraWorker
from flash.data.chat import Chat
from flash.data.images import Image
from flash.engines.interface import Finished, Generated, Sampling
from flash.models.merge import Merger
from flash.rollouts.episode import Generate, Stage
from flash.runs.events import Events
from flash.runs.heartbeat import REHEARSING, Heartbeat
from flash.runs.job import Job
from flash.teachers.scoring import Request, Scored
from flash.trainer.interface import TrainSequence


class SingleProcessBackend:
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
        events.phase(REHEARSING)
        self._set_engine_awake(False)
        self._worker.rehearse()
        self._sync()

    def generate(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        finished: Finished | None = None,
        images: Sequence[tuple[Image, ...]] | None = None,
    ) -> list[Generated]:
        has_stopped = partial(self._chat.ends_at_stop, stops=sampling.stop)
        outputs: list[Generated] = []

        def announce(index: int, output: Generated) -> None:
            if finished:
                finished(len(outputs) + index, output)

        self._set_engine_awake(True)
        for wave, its_sampling in waves(self._job, prompts, sampling):
            shown = images and images[len(outputs) : len(outputs) + len(wave)]
            outputs += self._server.complete(wave, its_sampling, has_stopped, announce, shown)
        return outputs

    def stream(self) -> "InProcessStream":
        return InProcessStream(self._server, self._chat, partial(self._set_engine_awake, True))

    def agent_loop(self, stage: Stage, generate: Generate) -> Any:
        from flash.backends.verl.child.agent_loop import EpisodeLoop, TurnClient

        return EpisodeLoop(stage, TurnClient(generate)).play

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

    def load(self, folder: Path) -> None:
        self._worker.load(folder)
        self._sync()

    def _start_server(self, config: DictConfig) -> Any:
        from flash.engines.vllm.in_process import InProcessEngine

        server = InProcessEngine(
            config.rollout, self._worker.engine.model_config, Heartbeat(self._job.run)
        )
        server.set_stride(self._job.plan["decode_stride"])
        return server

    def _set_engine_awake(self, awake: bool) -> None:
        """In sleep mode, the engine and the trainer's passes take turns with the memory."""
        if self._job.plan["engine_mode"] == "sleep" and awake != self._engine_is_awake:
            get_torch_device().empty_cache()
            self._server.set_awake(awake)
            self._engine_is_awake = awake

    def _sync(self) -> None:
        self._set_engine_awake(True)
        if self._server.merges:
            self._merger.deliver(self._server.load_merged)
        else:
            self._worker.export_adapter(self._job.scratch / "adapter")
            self._server.load_folder(str(self._job.scratch / "adapter"))


class InProcessStream:
    """Turns join and leave the engine's running batch one by one."""

    gathering_seconds = 0.0

    def __init__(self, server: Any, chat: Chat, wake: Callable[[], None]) -> None:
        self._server, self._chat, self._wake = server, chat, wake
        self._is_seeded = False
        self.advance, self.interrupt = server.advance, server.interrupt

    @property
    def is_busy(self) -> bool:
        return bool(self._server.is_busy)

    def submit(self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...]) -> str:
        self._wake()
        if not self._is_seeded:
            self._server.reseed(sampling.seed)
            self._is_seeded = True
        has_stopped = partial(self._chat.ends_at_stop, stops=sampling.stop)
        return str(self._server.submit(prompt, sampling, has_stopped, images))
