import sys
from types import SimpleNamespace

import peft
import torch

from flash.backends.embedded.generate import TorchSampler
from flash.backends.verl.child.backend import VerlBackend
from flash.models.adapted import LanguageModel, load_base
from flash.runs.child import run_supervised
from flash.training.job import Job
from flash.training.loop import train


class Replica:
    """Like vLLM, it knows the trainer only through the adapter files it is told to load."""

    def __init__(self, job, chat):
        self.job, self.chat, self.is_awake = job, chat, True
        self.server_handle = SimpleNamespace(
            load_adapter=SimpleNamespace(remote=self.load_adapter),
            generate_batch=SimpleNamespace(remote=self.generate_batch),
        )

    async def init_hybrid(self, workers):
        pass

    async def sleep(self):
        self.is_awake = False

    async def wake_up(self):
        self.is_awake = True

    async def load_adapter(self, folder, version):
        assert self.is_awake
        base = load_base(self.job.model_folder, torch.float32, False)
        peft.PeftModel.from_pretrained(base, folder)
        model = LanguageModel(base)
        self.sampler, self.version = TorchSampler(model, self.chat, 64, version), version

    async def generate_batch(self, prompts, sampling, version):
        assert self.is_awake and version == self.version
        return self.sampler.generate(prompts, sampling)


def work(events):
    def start(chat):
        VerlBackend._make_replicas = lambda *_: [Replica(job, chat) for _ in range(job.plan.gpus)]
        return VerlBackend(job, events)

    train(job, start, events)


job = Job.load(sys.argv[1])
run_supervised(work, job.run)
