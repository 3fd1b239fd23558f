"""verl's vLLM server, with its engine in the trainer's own process."""

import argparse
import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig
from torch import Tensor
from verl.utils.device import set_expandable_segments
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import ModelRegistry
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor import Executor

from flash.data.images import Image
from flash.engines.interface import Finished, Generated, Sampling
from flash.engines.patches import keep_transformers_classes
from flash.engines.vllm.images import EnginePrompts
from flash.engines.vllm.server import LoraServer, check_adapter_swap, sampling_params
from flash.engines.vllm.slots import request_name
from flash.engines.vllm.strides import StridingScheduler, can_stride
from flash.engines.vllm.tuned_worker import TunedWorker
from flash.engines.vllm.tuning import prefer_newer_runner
from flash.engines.vllm.worker_extension import lora_request
from flash.errors import RunError
from flash.hardware.toolkit import path_with_scripts
from flash.models.lora import AdapterLayout
from flash.models.merge import Weights
from flash.runs.heartbeat import Heartbeat

HasStopped = Callable[[list[int]], bool]


class InProcessEngine(LoraServer):
    """verl still derives the engine's arguments. No Ray actor, socket or second import of vLLM
    stands between the loop and the engine's core."""

    def __init__(
        self,
        config: DictConfig,
        model_config: DictConfig,
        heartbeat: Heartbeat,
        layout: AdapterLayout | None = None,
    ) -> None:
        # Not verl's constructor, which starts Ray.
        self.config, self.model_config = self._init_config(config), model_config
        self._validate_configs()
        self.replica_rank, self.node_rank, self.nnodes = 0, 0, 1
        self._disaggregation_role = "null"
        self.profiler_controller = SimpleNamespace(check_enable=bool)
        self._adapter: LoRARequest | None = None
        self.layout, self._has_tensors = layout, False
        self._requests, self._heartbeat = 0, heartbeat
        self._live: dict[str, tuple[Generated, HasStopped | None]] = {}
        # The sleep allocator rejects them.
        set_expandable_segments(not self.config.enable_sleep_mode)
        asyncio.run(self.launch_server())
        set_expandable_segments(True)

    async def run_server(self, args: argparse.Namespace) -> None:
        # Merged weights reach only a bfloat16 engine in this process.
        is_plain = not args.quantization and args.dtype == "bfloat16"
        is_here = args.distributed_executor_backend == "uni"
        self.merges = is_plain and is_here and not args.enable_lora
        self.layout = self.layout if is_here and not self.merges else None
        args.enable_lora = not self.merges
        keep_transformers_classes()
        if is_here:  # A worker in another process would choose for itself.
            prefer_newer_runner()
        for name in self.model_config.hf_config.architectures or ():
            # vLLM would import itself in another process, just to look at the class.
            if name in ModelRegistry.models:
                ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        config = self.engine_config(args)
        self.engine = LLMEngine(config, Executor.get_class(config), not args.disable_log_stats)
        self._prompts = EnginePrompts(self.engine.renderer)
        vocab_size = len(self.model_config.tokenizer)
        self.engine.collective_rpc("monkey_patch_model", kwargs={"vocab_size": vocab_size})

    @property
    def model(self) -> Any:
        return self.engine.model_executor.driver_worker.get_model()

    def begin_run(self, heartbeat: Heartbeat) -> None:
        # Each run brings its own variables, and a kernel may still have to be built.
        os.environ["PATH"] = path_with_scripts()
        self._heartbeat = heartbeat

    def release(self) -> None:
        """Leaves no request, cached prompt or unmerged adapter of the run that has ended. Merged
        weights stay, and the next run writes over them before it samples."""
        core = self.engine.engine_core.engine_core
        self._live, self._adapter, self._has_tensors = {}, None, False
        core.scheduler.set_pause_state(PauseState.UNPAUSED)
        core.abort_requests(list(core.scheduler.requests))
        while self.is_busy:
            self.engine.engine_core.get_output()
        self._forget_prompts()

    def load_merged(self, weights: Weights) -> Weights:
        self.model.load_weights(weights)
        self._forget_prompts()
        return list(self.model.named_parameters())

    def load_tensors(self, weights: Mapping[str, Tensor], slot: int = 0) -> None:
        self.engine.model_executor.driver_worker.lora_buffers.load(weights, slot)
        self._forget_prompts()
        self._has_tensors = True

    def load_folder(self, folder: str) -> None:
        unused = self.engine.collective_rpc("replace_adapter", args=(folder,))
        check_adapter_swap(unused, self.engine.reset_prefix_cache())
        self._adapter = lora_request(folder)

    def _forget_prompts(self) -> None:
        check_adapter_swap([], self.engine.reset_prefix_cache())

    def set_awake(self, awake: bool) -> None:
        if awake:
            self.engine.wake_up()
        else:
            self.engine.sleep(level=1)

    def set_stride(self, tokens: int) -> None:
        """Where the engine cannot stride, it goes on a token at a time."""
        scheduler = self.engine.engine_core.engine_core.scheduler
        worker: Any = getattr(self.engine.model_executor, "driver_worker", None)
        is_ours = isinstance(getattr(worker, "worker", None), TunedWorker)
        if is_ours and isinstance(scheduler, StridingScheduler) and can_stride(worker.model_runner):
            scheduler.set_stride(tokens)

    def complete(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        has_stopped: HasStopped,
        finished: Finished,
        images: Sequence[tuple[Image, ...]] | None = None,
    ) -> list[Generated]:
        self.reseed(sampling.seed)
        outputs = [Generated([], []) for _ in prompts]
        shown = images or [()] * len(prompts)
        # Long prompts tend to get long answers, which should not be the last to find a slot.
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        places = {self.submit(prompts[n], sampling, has_stopped, shown[n]): n for n in order}
        while self.is_busy:
            for name, output in self.advance():
                outputs[places[name]] = output
                finished(places[name], output)
        return outputs

    def reseed(self, seed: int) -> None:
        set_random_seed(seed)

    def submit(
        self,
        prompt: list[int],
        sampling: Sampling,
        has_stopped: HasStopped,
        images: tuple[Image, ...] = (),
        slot: int = 0,
    ) -> str:
        if not (self.merges or self._has_tensors or self._adapter):
            raise RunError("vLLM holds no adapter, and would sample from the base model.")
        self._heartbeat.again()
        self._requests += 1
        request: Any = self.engine.input_processor.process_inputs(
            request_name(self._requests, slot),
            self._prompts.prompt(prompt, images),
            sampling_params(sampling),
            self.engine.get_supported_tasks(),
            lora_request=self._adapter,
        )
        if slot:
            request.cache_salt = str(slot)  # Another adapter's cached prompt is of no use.
        self.engine.engine_core.add_request(request)
        self._live[request.request_id] = Generated([], []), has_stopped if sampling.stop else None
        return str(request.request_id)

    @property
    def is_busy(self) -> bool:
        """The core still has work after the last token: a step in flight, and slots to free."""
        core = self.engine.engine_core.engine_core
        return bool(self._live or core.batch_queue or core.scheduler.has_requests())

    def advance(self) -> list[tuple[str, Generated]]:
        """Steps the engine's core, and returns what ended. vLLM's output processor would spend CPU
        time in each step, to build objects that nothing here reads."""
        self._heartbeat.again()
        core, ended = self.engine.engine_core, []
        for news in core.get_output().outputs:
            name, (output, has_stopped) = news.request_id, self._live[news.request_id]
            before = len(output.tokens)
            if news.new_token_ids:
                output.tokens.extend(news.new_token_ids)
                output.logprobs.extend(news.new_logprobs.logprobs[:, 0].tolist())
            if news.finish_reason is None:
                lengths = range(before + 1, len(output.tokens) + 1)
                if not (has_stopped and any(has_stopped(output.tokens[:n]) for n in lengths)):
                    continue
                core.abort_requests([name])
            elif news.finish_reason not in (FinishReason.STOP, FinishReason.LENGTH):
                output = Generated([], [])
            del self._live[name]
            ended.append((name, output))
        return ended

    def interrupt(self) -> list[tuple[str, Generated]]:
        """Ends every request, and returns what each has so far. The engine is then idle."""
        core, ended = self.engine.engine_core.engine_core, []
        # The tokens that are already on their way are worth keeping.
        core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        while core.batch_queue:
            ended += self.advance()
        core.scheduler.set_pause_state(PauseState.UNPAUSED)
        begun, self._live = [(name, output) for name, (output, _) in self._live.items()], {}
        self.engine.engine_core.abort_requests([name for name, _ in begun])
        while self.is_busy:
            self.advance()
        return ended + begun
