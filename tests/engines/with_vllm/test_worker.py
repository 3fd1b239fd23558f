"""Flash's subclass of vLLM's worker."""

from unittest.mock import Mock

import pytest
import torch

from flash.engines.vllm.tuned_worker import TunedWorker


@pytest.fixture
def worker_and_allocator(monkeypatch):
    allocator = Mock()
    monkeypatch.setattr("vllm.v1.worker.gpu_worker.get_mem_allocator_instance", lambda: allocator)
    # Another process takes more of the card than sleeping frees.
    monkeypatch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=[(9, 10), (2, 10)]))
    return TunedWorker.__new__(TunedWorker), allocator


def test_the_engine_sleeps_while_a_neighbour_grows(worker_and_allocator):
    worker, allocator = worker_and_allocator

    worker.sleep(1)

    allocator.sleep.assert_called_once_with(offload_tags=("weights",))


def test_any_other_failure_to_sleep_is_raised(worker_and_allocator):
    worker, allocator = worker_and_allocator
    allocator.sleep.side_effect = AssertionError("not mapped")

    with pytest.raises(AssertionError, match="not mapped"):
        worker.sleep(1)
