"""What a server's process is told."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.models.adapter_spec import AdapterSpec
from flash.models.chat_template import PLAIN_TEMPLATE
from flash.models.tokenizer import load_chat
from flash.runs.directory import RunDirectory

BASE = "base"
"""The name that the base model is served under."""
SPEC_VARIABLE = "FLASH_SERVER_SPEC"
KEY_VARIABLE = "FLASH_SERVER_KEY"
READY = "serving at "
"""The phase that a server enters once it answers. Its address follows."""
_VLLM_CHAT_FLAGS = (
    *("--chat-template", "--default-chat-template-kwargs", "--trust-request-chat-template"),
    *("--tool-call-parser", "--reasoning-parser"),
)


@dataclass(frozen=True)
class ServerSpec:
    name: str
    host: str
    port: int
    config: RunConfig
    model_folder: Path
    adapter: AdapterSpec
    has_vision: bool
    vocab_size: int
    end_tokens: list[int]
    context: int | None
    template: str | None
    """The one that the run was trained with, unless that is the model's own."""
    engine: dict[str, Any]
    """torch's device and dtype, or vLLM's arguments."""
    extra_words: list[str] | None
    """The user's own for vLLM. None if the server is transformers'."""
    directory: RunDirectory
    sampled_context: int = 0
    """The limit that the run sampled under, by which LongRoPE's frequencies were chosen."""

    @property
    def has_vllm_chat_flag(self) -> bool:
        """Whether the user chose a template or a parser of vLLM's, in place of training's."""
        words = (word.replace("_", "-") for word in self.extra_words or ())
        return any(word.startswith(_VLLM_CHAT_FLAGS) for word in words)

    def load_chat(self) -> Chat:
        # The plain one is for vLLM. `Chat` writes such prompts itself, as it did in training.
        is_plain = (self.template or "").endswith(PLAIN_TEMPLATE)
        return load_chat(self.model_folder, self.config, None if is_plain else self.template)

    def save(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(self))

    @staticmethod
    def load(path: str) -> "ServerSpec":
        spec: ServerSpec = pickle.loads(Path(path).read_bytes())
        return spec
