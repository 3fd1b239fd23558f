"""Compares an export, loaded as a user would load it, with the model that was trained."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoTokenizer

from flash.data.chat import Chat
from flash.data.prompts import Message
from flash.errors import RunError
from flash.export.weights import stored_dtype
from flash.launch.base_model import Base
from flash.launch.trained import Trained
from flash.models.adapted import AdaptedModel, load_base
from flash.runs.samples import last_samples

TOLERANCE = 0.1
"""The error that an export may have, as a share of all that the adapter changes."""
PROBE_TOKENS = 128
_PLAIN_EXCHANGES = [
    ("What is 17 plus 25?", "17 plus 25 is 42."),
    ("Name a river, and say where it flows.", "The Danube flows from Germany to the Black Sea."),
]


@dataclass(frozen=True)
class Agreement:
    tokens: int
    adapter_effect: float
    """The RMS difference between the trained model's logits and the base's."""
    error: float
    """The same, between the export's and the trained model's."""

    @property
    def share(self) -> float:
        return self.error / self.adapter_effect

    @property
    def holds(self) -> bool:
        return self.share <= TOLERANCE


class Check:
    def __init__(self, trained: Trained, base: Base) -> None:
        self._base, self._config = base, trained.config
        self._prompts, self._probes = _probes(trained, base.chat)
        self._expected, self._effect = self._measure_the_trained_model()
        if not self._effect > 0:
            raise RunError(
                f"{trained.name} gives the base model's logits, or none that are finite, so there "
                "is nothing to export. Name another checkpoint."
            )

    def of_weights(self, folder: Path, is_merged: bool) -> Agreement:
        model = self._load(folder if is_merged else self._base.folder)
        if not is_merged:
            peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        error = _distance(self._logits(_computing_in_fp32(model)), self._expected)
        return Agreement(len(self._expected), self._effect, error)

    def of_tokenizer(self, folder: Path) -> None:
        config = self._config
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
        own = self._base.chat
        exported = Chat(loaded, config.data.chat_template_kwargs, own.processor)
        for prompt in self._prompts:
            if _tokens(exported, prompt) != _tokens(own, prompt):
                raise RunError(
                    "The exported tokenizer writes a prompt differently from training, so nothing "
                    "was exported. Give the base model a chat template of its own."
                )

    def _measure_the_trained_model(self) -> tuple[Tensor, float]:
        model = self._load(self._base.folder)
        AdaptedModel(model, self._base.adapter, 0, self._config.model)
        trained = self._logits(_computing_in_fp32(model))
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.enable_adapters(False)
        return trained, _distance(self._logits(model), trained)

    def _load(self, folder: Path) -> Any:
        return load_base(folder, stored_dtype(folder), self._config.trust_remote_code)

    @torch.no_grad()
    def _logits(self, model: Any) -> Tensor:
        """Centred, since a softmax ignores what all of a position's logits share."""
        model.eval()
        rows = [model(input_ids=torch.tensor([p]), use_cache=False).logits[0] for p in self._probes]
        logits_TV = torch.cat(rows)[:, : self._base.vocab_size].float()
        return logits_TV - logits_TV.mean(-1, keepdim=True)


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _computing_in_fp32(model: Any) -> Any:
    """bfloat16 arithmetic would drown a small adapter. Widening one weight at a time, as it is
    used, needs no more memory than the checkpoint has."""
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_floating_point() and weight.dtype != torch.float32:
                parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    return model


def _probes(trained: Trained, chat: Chat) -> tuple[list[list[Message]], list[list[int]]]:
    """Prompts, and their tokens with an answer's. The run's own last samples are among them."""
    own = {sample["prompt"]: sample["completion"] for sample in last_samples(trained.run, 32)}
    system = trained.config.data.system_prompt
    opening = [{"role": "system", "content": system}] if system else []
    prompts, probes = [], []
    for question, answer in [*_PLAIN_EXCHANGES, *list(own.items())[:2]]:
        prompts.append([*opening, {"role": "user", "content": question}])
        probes.append(_tokens(chat, prompts[-1], answer)[-PROBE_TOKENS:])
    return prompts, probes


def _tokens(chat: Chat, prompt: list[Message], answer: str = "") -> list[int]:
    return chat.encode([chat.render_prompt(prompt) + answer])[0]


def _distance(one_TV: Tensor, other_TV: Tensor) -> float:
    return float((one_TV - other_TV).square().mean().sqrt())
