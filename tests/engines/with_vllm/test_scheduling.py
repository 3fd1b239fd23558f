"""The order of work, with vLLM's own scheduler and model runner."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from flash.algorithms import early_update
from flash.backends.verl.child.__main__ import start_colocated
from flash.engines.interface import Sampling
from flash.models.shape import build_skeleton, read_shape
from flash.models.tokenizer import load_chat
from flash.plan import memory
from flash.plan.facts import Workload
from flash.runs.events import EVENTS_VARIABLE, Events
from flash.training.loop import train
from tests import tiny
from tests.engines.with_vllm.test_engine import REWARD

SMALL = (
    *("worker.gpu=h100", "engine.agent_loop_workers=1", "data.eval=null", "engine.decode_stride=2"),
    *("rollout.group_size=2", "engine.fused_layers=false", "engine.merge_adapter=true"),
)


@pytest.fixture
def start(make_job, project, monkeypatch):
    def run(*settings):
        model = tiny.save_model(project / "qwen3", "qwen3", head_dim=64, num_hidden_layers=1)
        (project / "environment.py").write_text(REWARD)
        job = make_job(f"model={model}", *SMALL, *settings)
        monkeypatch.setenv(EVENTS_VARIABLE, str(job.run.events_file))
        events = Events(job.run.events_file)
        return job, events, start_colocated(job, events, load_chat(model, job.config))

    return run


def watch_scheduler(backend, monkeypatch):
    """The scheduler, and a list that gets the number of prompts in each batch that has any."""
    scheduler, admitted = backend._server.engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule

    def counting(*arguments):
        batch = schedule(*arguments)
        admitted.extend(filter(None, [len(batch.scheduled_new_reqs)]))
        return batch

    monkeypatch.setattr(scheduler, "schedule", counting)
    return scheduler, admitted


def test_slots_are_refilled_in_blocks_and_greedy_rows_stay_the_same(start, monkeypatch):
    job, _, backend = start(
        "engine.max_num_seqs=8", "engine.max_model_len=104", "rollout.max_completion_tokens=8"
    )
    scheduler, admitted = watch_scheduler(backend, monkeypatch)
    prompts = [[5 + n] * (9 + n % 5) for n in range(14)]
    ends = list(range(0, 400, 3))
    greedy = Sampling(8, 0.0, 1.0, None, [], ends)

    in_waves = backend.generate(prompts[:7], greedy) + backend.generate(prompts[7:], greedy)
    admitted.clear()
    told = {}
    refilled = backend.generate(prompts, greedy, told.__setitem__)

    assert len({len(row.tokens) for row in in_waves}) > 1
    assert [row.tokens for row in refilled] == [row.tokens for row in in_waves]
    assert told == dict(enumerate(refilled))
    assert admitted[0] == 8 and sum(admitted) == 14 and min(admitted[:-1]) >= 2

    # With more slots than the cache can follow, a row is set aside and goes on later.
    pool = scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - 5)
    monkeypatch.setattr(scheduler, "_preempt_request", Mock(wraps=scheduler._preempt_request))
    crowded = backend.generate(prompts[:7], greedy)
    assert scheduler._preempt_request.called
    assert [row.tokens for row in crowded] == [row.tokens for row in in_waves[:7]]

    # The blocks that the planner counts hold two groups to their end, with each prompt once.
    pool.free_blocks(taken)
    prompts, work = [[5] * 95] * 4 + [[6] * 80] * 4, Workload(2, 4, 95, 8, 1, 1)
    shape = read_shape(build_skeleton(job.model_folder, False), "tiny")
    size = memory.shared_kv_cache(shape, work, 2, 8, memory.BF16)
    blocks = size // (memory.KV_BLOCK_TOKENS * shape.kv_values_per_token * memory.BF16) - 1
    pool.get_new_blocks(pool.get_num_free_blocks() - blocks)
    admitted.clear()
    scheduler._preempt_request.reset_mock()
    whole = backend.generate(prompts, replace(greedy, end_tokens=[]))
    assert blocks < 8 * 6 and admitted == [8] and not scheduler._preempt_request.called
    assert {len(row.tokens) for row in whole} == {8}


def test_a_group_is_trained_while_vllm_decodes_the_next(start, monkeypatch):
    sizes = ("rollout.prompts_per_step=2", "rollout.max_completion_tokens=4")
    # Two slots, so that the groups end one after the other.
    pins = ("engine.max_num_seqs=2", "engine.overlap_update=true", "train.learning_rate=0.05")
    job, events, backend = start(*sizes, *pins)
    monkeypatch.setattr(early_update, "LEAST_SHARE_OF_A_PASS", 0)
    monkeypatch.setattr(early_update, "SETTLING_SECONDS", 0)

    train(job, lambda _: backend, events)

    first, second = job.run.metrics()
    assert first["grad_norm"] > 0 and second["early_groups"] >= 1
    assert second["rollout_kl"] < 0.002
    phases = sum(second[f"{phase}_seconds"] for phase in ("generate", "score", "update"))
    assert phases == pytest.approx(second["step_seconds"], rel=0.1, abs=0.1)


def test_a_run_ahead_carries_unfinished_completions_over_an_update(start):
    sizes = ("rollout.prompts_per_step=1", "rollout.max_completion_tokens=6", "train.steps=3")
    job, events, backend = start(*sizes, "rollout.run_ahead=1", "engine.max_num_seqs=3")

    train(job, lambda _: backend, events)

    steps = job.run.metrics()
    assert [line["completions"] for line in steps] == [2, 2, 2]
    assert max(line["max_staleness"] for line in steps) == 1
    assert all(line.get("rollout_kl", 0) < 0.002 for line in steps)
