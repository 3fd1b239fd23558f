"""Chooses a run's chat template, such that SFT can teach the token that ends a turn."""

from pathlib import Path

from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.data.masks import closing_tokens
from flash.errors import KeyRefused
from flash.models.chat_template import chosen_template
from flash.models.end_token import ending_with, untrained_tokens
from flash.models.files import fetch_weights
from flash.models.tokenizer import configured_ends, load_chat
from flash.remote.hosting import host_folder


def read_chat(
    folder: Path, config: RunConfig, teaches_ends: bool, is_resumed: bool
) -> tuple[Chat, str | None, list[str]]:
    """The chat, its template unless that is the model's own, and warnings."""
    template = chosen_template(folder, config, config.lora.init_from)
    chat, own = load_chat(folder, config, template), configured_ends(folder)
    ends = closing_tokens(chat) if teaches_ends else []
    # An instruction-tuned model names its template's end. Its data need not wait for a download.
    trains_here = config.worker.place == "local" or host_folder() is not None
    if set(ends) - set(own) and trains_here and not Path(config.model).is_absolute():
        fetch_weights(config.model, config.revision)
    untrained = untrained_tokens(folder, chat, ends) if ends else []
    if not untrained:
        return chat, template, []
    spell = chat.tokenizer.convert_ids_to_tokens
    cause = (
        f"The chat template ends a turn with {spell(untrained[0])}, which {config.model} was "
        "never trained on. LoRA cannot teach it, so answers would not end."
    )
    fix = "Use an instruction-tuned model, or a data.chat_template whose turns end with eos_token."
    # An earlier adapter keeps its template, and a model's config may know better than this test.
    if config.lora.init_from or untrained[0] in own:
        return chat, template, [f"{cause} {fix}"]
    usable = sorted(set(own) - set(untrained_tokens(folder, chat, own)))
    if usable and len(untrained) == 1:
        mended = ending_with(chat, untrained[0], usable[0])
        other = load_chat(folder, config, mended)
        if usable[0] in (now := closing_tokens(other)) and untrained[0] not in now:
            instead = f"This run ends the assistant's turns with {spell(usable[0])} instead"
            return other, mended, [f"{cause} {instead}, and saves that template with the adapter."]
    if is_resumed:
        return chat, template, [f"{cause} {fix}"]
    raise KeyRefused(
        "data.chat_template" if config.data.chat_template else "model", f"{cause} {fix}"
    )
