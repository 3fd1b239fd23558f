"""Drives verl's workers and vLLM replicas, which are Ray actors, for the shared training loop."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence
from math import ceil
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from flash.backends.verl.child import cluster
from flash.backends.verl.child.config import load_config
from flash.backends.verl.child.waves import waves
from flash.backends.verl.child.worker import LoraWorker
from flash.data.images import Image
from flash.engines.interface import Finished, Generated, Sampling
from flash.rollouts.episode import Generate, Stage
from flash.runs.events import Events
from flash.runs.heartbeat import REHEARSING
from flash.runs.job import Job
from flash.teachers.scoring import Request, Scored
from flash.trainer.interface import TrainSequence


class RayBackend:
    def __init__(self, job: Job, events: Events) -> None:
        config = load_config(job)
        cluster.start_ray(job, config)
        self._loop = asyncio.new_event_loop()
        self._sleeps = job.plan["engine_mode"] == "sleep"
        self._exchange = job.scratch / "adapter"
        self._version, self._engines_are_awake = 0, True
        self._job = job
        self._workers = cluster.start_workers(job, config, LoraWorker)
        self._replicas = self._make_replicas(config)
        events.phase("loading the trainer and vLLM")
        engines = [replica.init_hybrid(self._workers) for replica in self._replicas]
        if job.plan["offload_trainer"]:
            # The two copies of the weights do not fit together.
            self._wait([self._load_trainer()])
            self._wait(engines)
        else:
            self._wait([*engines, self._load_trainer()])
        events.phase(REHEARSING)
        self._set_engines_awake(False)
        self._workers.rehearse()
        self._sync()

    def generate(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        finished: Finished | None = None,
        images: Sequence[tuple[Image, ...]] | None = None,
    ) -> list[Generated]:
        self._set_engines_awake(True)
        shown = images or [()] * len(prompts)
        outputs: list[Generated] = []
        for wave, its_sampling in waves(self._job, prompts, sampling):
            outputs += self._generate_wave(wave, its_sampling, shown[len(outputs) :][: len(wave)])
        return outputs

    def _generate_wave(
        self, prompts: list[list[int]], sampling: Sampling, images: Sequence[tuple[Image, ...]]
    ) -> list[Generated]:
        # Whole runs of neighbours, so that a group's prompt is computed on one replica.
        size = ceil(len(prompts) / len(self._replicas))
        shares = self._wait(
            replica.server_handle.generate_batch.remote(
                prompts[index * size : (index + 1) * size],
                sampling.reseeded(index),
                self._version,
                images[index * size : (index + 1) * size],
            )
            for index, replica in enumerate(self._replicas)
        )
        return [generated for share in shares for generated in share]

    def agent_loop(self, stage: Stage, generate: Generate) -> Any:
        from flash.backends.verl.child.agent_loop import EpisodeLoop, TurnClient

        return EpisodeLoop(stage, TurnClient(generate)).play

    def update(self, batches: list[list[TrainSequence]], learning_rate: float) -> dict[str, float]:
        self._set_engines_awake(False)
        metrics: dict[str, float] = self._workers.update(batches, learning_rate)[0]
        started = time.perf_counter()
        self._sync()
        return metrics | {"sync_seconds": time.perf_counter() - started}

    def score(self, requests: list[Request], top_k: int) -> list[Scored | None]:
        self._set_engines_awake(False)
        by_request = zip(*self._workers.score(requests, top_k), strict=True)
        return [next(filter(None, answers)) for answers in by_request]

    def save(self, folder: Path) -> None:
        self._workers.save(folder)

    def load(self, folder: Path) -> None:
        self._workers.load(folder)
        self._sync()

    def _make_replicas(self, config: DictConfig) -> list[Any]:
        # Imported here, so that vLLM loads while the workers start.
        from flash.engines.vllm.server import LoraReplica

        rollout, gpus = config.actor_rollout_ref.rollout, config.trainer.n_gpus_per_node
        return [
            LoraReplica(rank, rollout, config.actor_rollout_ref.model, gpus)
            for rank in range(self._job.plan.gpus // rollout.tensor_model_parallel_size)
        ]

    async def _load_trainer(self) -> None:
        await asyncio.gather(*self._workers.execute_all_async("init_model"))

    def _set_engines_awake(self, awake: bool) -> None:
        """In sleep mode, the engines and the trainer's passes take turns with the memory."""
        if self._sleeps and awake != self._engines_are_awake:
            self._wait(
                replica.wake_up() if awake else replica.sleep() for replica in self._replicas
            )
            self._engines_are_awake = awake

    def _sync(self) -> None:
        self._workers.export_adapter(self._exchange)
        self._set_engines_awake(True)
        self._version += 1
        self._wait(
            replica.server_handle.load_adapter.remote(str(self._exchange), self._version)
            for replica in self._replicas
        )

    def _wait(self, pending: Iterable[Awaitable[Any]]) -> list[Any]:
        async def gathered() -> list[Any]:
            return await asyncio.gather(*pending)

        return self._loop.run_until_complete(gathered())
