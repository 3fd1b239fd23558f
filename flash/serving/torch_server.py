"""transformers' own server, with one copy of the weights behind both of its names."""

import socket
from typing import Any

import torch
import uvicorn
from fastapi import HTTPException
from jinja2 import TemplateError
from peft.tuners.lora import LoraLayer
from transformers import GenerationConfig
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState, Modality

from flash.errors import first_line
from flash.models.adapted import AdaptedModel, load_base
from flash.models.longrope import fix_frequencies
from flash.models.tokenizer import load_chat
from flash.serving.bodies import Refusal
from flash.serving.gate import Gate, error_response
from flash.serving.spec import BASE, ServerSpec

USUAL_REPLY_TOKENS = 1024


def serve(spec: ServerSpec, listener: socket.socket) -> None:
    config = uvicorn.Config(build_app(spec), log_level="warning", lifespan="on")
    uvicorn.Server(config).run([listener])


def build_app(spec: ServerSpec) -> Any:
    models, state = _Models(spec), _OneQueue()
    data = spec.config.data
    for_images = {"processor_kwargs": data.image_processor_kwargs} if spec.has_vision else {}
    chat = _ChatHandler(models, state, data.chat_template_kwargs | for_images)
    app = build_server(models, chat, _CompletionHandler(models, state), None, None, state)
    app.add_exception_handler(Refusal, lambda _, refusal: error_response(refusal))
    return Gate(app)


class _Variant:
    """The model, with the adapter switched on or off whenever its turn comes."""

    def __init__(self, model: AdaptedModel, is_adapted: bool) -> None:
        self._model, self._is_adapted = model, is_adapted
        self._layers = [one for one in model.module.modules() if isinstance(one, LoraLayer)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.module, name)

    def generate(self, **arguments: Any) -> Any:
        for layer in self._layers:
            layer.enable_adapters(self._is_adapted)
        if (seed := vars(arguments["generation_config"]).pop("seed", None)) is not None:
            torch.manual_seed(seed)
        with self._model.autocast():
            return self._model.module.generate(**arguments)


class _Models(ModelManager):
    def __init__(self, spec: ServerSpec) -> None:
        super().__init__()
        config, engine = spec.config, spec.engine
        dtype, device = getattr(torch, engine["dtype"]), torch.device(engine["device"])
        base = load_base(spec.model_folder, dtype, config.trust_remote_code, device)
        model = AdaptedModel(base, spec.adapter, config.train.seed, config.model)
        fix_frequencies(model.language, spec.sampled_context)
        base.eval()
        padding = range(spec.vocab_size, base.get_output_embeddings().out_features)
        base.generation_config = GenerationConfig(
            do_sample=True,
            top_k=config.rollout.top_k or 0,
            eos_token_id=spec.end_tokens or None,
            suppress_tokens=list(padding) or None,
        )
        self.context = spec.context
        self._variants = {spec.name: _Variant(model, True), BASE: _Variant(model, False)}
        self._modality = Modality.VLM if spec.has_vision else Modality.LLM
        self._processor = _processor(spec)

    def process_model_name(self, name: str) -> str:
        return name

    def get_model_modality(self, *_: Any, **__: Any) -> Any:
        return self._modality

    def load_model_and_processor(self, name: str) -> tuple[_Variant, Any]:
        return self._variants[name], self._processor


class _OneQueue(GenerationState):
    def get_manager(self, *_: Any, **__: Any) -> Any:
        return super().get_manager(BASE)


class _Checked:
    """What both handlers lack: a limit at the model's context, and errors that say why."""

    model_manager: _Models

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        try:
            return await super().handle_request(body, request_id)  # type: ignore[misc]
        except HTTPException as error:
            raise Refusal(str(error.detail)) from None
        except (TemplateError, ValueError, TypeError, KeyError, OSError) as error:
            raise Refusal(f"The request cannot be put to the model: {first_line(error)}") from None

    def _build_generation_config(self, body: dict[str, Any], *arguments: Any, **named: Any) -> Any:
        # The handler would seed at once, while earlier requests still draw numbers.
        seed = body.pop("seed", None)
        config = super()._build_generation_config(body, *arguments, **named)  # type: ignore[misc]
        config.max_new_tokens = int(body.get("max_tokens", USUAL_REPLY_TOKENS))
        config.seed = None if seed is None else int(seed)
        return config

    def _streaming(self, *arguments: Any, **named: Any) -> Any:
        self._fit(*arguments[4:6])
        return super()._streaming(*arguments, **named)  # type: ignore[misc]

    async def _non_streaming(self, *arguments: Any, **named: Any) -> Any:
        self._fit(*arguments[4:6])
        return await super()._non_streaming(*arguments, **named)  # type: ignore[misc]

    def _fit(self, inputs: Any, config: Any) -> None:
        length, context = inputs["input_ids"].shape[-1], self.model_manager.context
        if not length:
            raise Refusal("The prompt is empty.")
        if context and length >= context:
            raise Refusal(f"The prompt has {length:,} tokens, and the context is {context:,}.")
        if context:
            config.max_new_tokens = min(config.max_new_tokens, context - length)


class _ChatHandler(_Checked, ChatCompletionHandler):
    pass


class _CompletionHandler(_Checked, CompletionHandler):
    pass


def _processor(spec: ServerSpec) -> Any:
    chat = load_chat(spec.model_folder, spec.config)
    if chat.processor:
        return chat.processor.loaded
    chat.tokenizer.chat_template = spec.template or chat.tokenizer.chat_template
    return chat.tokenizer
