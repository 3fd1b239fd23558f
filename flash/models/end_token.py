"""Finds an end token that the model was never trained on, and ends turns with one that it was.

Such a token's row of the output head is all but equal to those of the other unused tokens. LoRA
leaves the head alone, so it can make the token no likelier than they are, and a turn never ends.
"""

import json
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from flash.data.chat import Chat

# As a share of a usual row's length. SmolLM2-135M's <|im_end|> is 0.02 from the nearest other
# added token, and its instruction-tuned release's is 0.2.
LEAST_DISTANCE = 0.05
USUAL_ROWS = 2048
# A model with a tied head stores only its embeddings.
_HEADS = ("lm_head", "embed_out", "embed_tokens", "wte", "word_embeddings", "embeddings")


def untrained_tokens(folder: Path, chat: Chat, tokens: list[int]) -> list[int]:
    """Those of `tokens` that the head cannot tell from another added token. Reads few rows."""
    import torch

    stored: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        # Fetching the weights explains a damaged file.
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            stored |= dict.fromkeys(file.keys(), path)
    names = (name for head in _HEADS for name in stored if f".{name}".endswith(f".{head}.weight"))
    if (name := next(names, None)) is None:
        return []
    with safe_open(stored[name], "pt") as file:
        head = file.get_slice(name)
        size = head.get_shape()[0]
        added = [n for n in sorted({*chat.tokenizer.added_tokens_decoder, *tokens}) if n < size]
        rows = torch.cat([head[n : n + 1] for n in added]).float()
        usual = head[size // 4 : size // 4 + USUAL_ROWS].float()
    least = LEAST_DISTANCE * (usual - usual.mean(0)).norm(dim=1).median()
    close = {n: (rows - rows[added.index(n)]).norm(dim=1) < least for n in tokens if n < size}
    return [token for token, is_close in close.items() if is_close.sum() > 1]


def ending_with(chat: Chat, old: int, new: int) -> str:
    """The chat's template, with another token at the end of the assistant's turns alone.

    A first prompt so stays as it was, and the adapter works under the original template too.
    """
    was, now = chat.tokenizer.convert_ids_to_tokens([old, new])
    lead = chat.dialect.opening.rpartition(was)[2]
    opening, was, now = map(_literal, (lead, was, now))
    # Jinja drops one newline at the end of a template, and one after a tag.
    source = chat.tokenizer.get_chat_template().removesuffix("\n")
    return (
        f"{{% set conversation %}}\n{source}{{{{ '' }}}}{{% endset %}}\n"
        f"{{% for part in conversation.split({opening}) %}}\n"
        f"{{{{ part if loop.first else {opening} + part.replace({was}, {now}, 1) -}}}}\n"
        "{% endfor %}"
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
