"""What runs inside vLLM's worker process."""

import logging
import os
from pathlib import Path
from typing import Any

from verl.workers.rollout.vllm_rollout.utils import (
    VLLM_LORA_INT_ID,
    VLLM_LORA_NAME,
    vLLMColocateWorkerExtension,
)
from vllm.lora.request import LoRARequest
from vllm.utils.torch_utils import set_random_seed

from flash.engines.vllm.prepare import prepare_vllm
from flash.runs.events import EVENTS_VARIABLE, Events
from flash.runs.failures import describe


def lora_request(folder: str) -> LoRARequest:
    return LoRARequest(lora_name=VLLM_LORA_NAME, lora_int_id=VLLM_LORA_INT_ID, lora_path=folder)


class LoraLoader(vLLMColocateWorkerExtension):
    """vLLM makes this a base class of its worker."""

    def __new__(cls, **kwargs: Any) -> Any:
        logging.getLogger("vllm").addHandler(_ErrorReporter())
        if config := kwargs.get("vllm_config"):
            prepare_vllm(config.model_config.model)
        return super().__new__(cls, **kwargs)

    def reseed(self, seed: int) -> None:
        set_random_seed(seed)

    def replace_adapter(self, folder: str) -> list[str]:
        """Returns the adapter's layers that the engine has no match for. vLLM skips those."""
        self.remove_lora(VLLM_LORA_INT_ID)
        self.add_lora(lora_request(folder))
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(manager.get_adapter(VLLM_LORA_INT_ID).loras.keys() - manager.modules.keys())


class _ErrorReporter(logging.Handler):
    """When the engine fails, its caller learns only that it did. The cause is known only here."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            Events(Path(os.environ[EVENTS_VARIABLE])).error(f"vLLM: {describe(record.exc_info[1])}")
