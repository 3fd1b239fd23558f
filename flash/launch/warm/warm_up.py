"""The worker's first task: it loads what a run would, and has the kernels compiled."""

import sys
from dataclasses import replace

from flash.backends.start import start_backend, start_trainer
from flash.engines.interface import Sampling
from flash.models.tokenizer import load_chat
from flash.runs.events import Events
from flash.runs.job import Job
from flash.training.child import run_supervised

TOKENS = 16


def work(job: Job, events: Events) -> None:
    chat, rollout = load_chat(job.model_folder, job.config, job.chat_template), job.config.rollout
    if job.plan.backend == "embedded" or not job.algorithm_spec.generates:
        start_trainer(job, events, chat)
        return
    sampling = Sampling.of(rollout, job.end_tokens)
    sampling = replace(sampling, max_tokens=min(TOKENS, sampling.max_tokens))
    prompt = list(job.prose[0][: job.plan.engine.max_model_len - sampling.max_tokens])
    start_backend(job, events, chat).generate([prompt] * job.plan.engine.max_num_seqs, sampling)


if __name__ == "__main__":
    job = Job.load(sys.argv[1])
    run_supervised(lambda events: work(job, events), job.run)
