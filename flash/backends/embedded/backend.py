"""One copy of the model samples and learns in turn."""

from collections.abc import Sequence

import torch

from flash.data.chat import Chat
from flash.data.images import Image
from flash.engines.interface import Finished, Generated, Sampling, Stream
from flash.engines.torch.sampler import TorchSampler
from flash.models.adapted import AdaptedModel, LanguageModel, load_base
from flash.rollouts.turns import BatchStream
from flash.runs.heartbeat import Heartbeat
from flash.runs.job import Job
from flash.teachers.scoring import Request, Scored
from flash.trainer.learner import Learner
from flash.trainer.local_teacher import LocalTeacher
from flash.trainer.ranks import Ranks


class EmbeddedBackend(Learner):
    def __init__(self, job: Job, chat: Chat) -> None:
        config, plan = job.config, job.plan
        dtype, device = getattr(torch, plan.trainer.dtype), torch.device(plan.trainer.device)
        base = load_base(job.model_folder, dtype, config.trust_remote_code, device)
        heartbeat = Heartbeat(job.run)
        heartbeat.follow(base)
        self.model = AdaptedModel(base, job.adapter, config.train.seed, config.model)
        optimizer = torch.optim.AdamW(
            self.model.weights.values(), weight_decay=config.train.weight_decay, fused=True
        )
        if job.algorithm_spec.generates:
            self._sampler = TorchSampler(self.model, chat, plan.engine.max_num_seqs)
        super().__init__(job, self.model, optimizer, Ranks())
        if job.teacher and job.teacher.shape:
            teacher = load_base(job.teacher.folder, dtype, config.trust_remote_code, device)
            heartbeat.follow(teacher)
            self._teacher = LocalTeacher(job, LanguageModel(teacher), Ranks())

    def generate(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        finished: Finished | None = None,
        images: Sequence[tuple[Image, ...]] | None = None,
    ) -> list[Generated]:
        return self._sampler.generate(prompts, sampling, finished, images)

    def stream(self) -> Stream:
        return BatchStream(self)

    def score(self, requests: list[Request], top_k: int) -> list[Scored | None]:
        return self._teacher.score(requests, top_k)
