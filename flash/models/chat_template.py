"""The chat template that a run uses in place of its model's own."""

import json
from pathlib import Path

from jinja2 import TemplateSyntaxError

from flash.config.schema import RunConfig
from flash.data.dialect import QUESTION
from flash.errors import InputError, KeyRefused, first_line
from flash.models.adapter_spec import TEMPLATE_FILE
from flash.models.files import locate_model
from flash.models.tokenizer import load_chat

# What `Chat` gives a model without a template, for the programs that need one.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{% if message['role'] == 'assistant' %}"
    "{{ message['content'] }}{{ eos_token }}{% else %}"
    "{% if not loop.first %}{{ '\\n\\n' }}{% endif %}{{ message['content'] }}"
    "{% endif %}{% endfor %}"
)


def chosen_template(folder: Path, config: RunConfig, adapter: str | None) -> str | None:
    """The config's, or else the one that `adapter` was trained with. None is the model's own."""
    key, source = "data.chat_template", config.data.chat_template
    if source is None and adapter and Path(adapter, TEMPLATE_FILE).is_file():
        key, source = "lora.init_from", str(Path(adapter, TEMPLATE_FILE))
    if source is None:
        return None
    try:
        template = _read(source, config)
        tokenizer = load_chat(folder, config).tokenizer
    except InputError as error:
        raise KeyRefused(key, str(error)) from None
    is_plain = template.endswith(PLAIN_TEMPLATE) and not tokenizer.chat_template
    if is_plain or template == tokenizer.chat_template:
        return None
    if problem := _problem(folder, config, template):
        raise KeyRefused(key, f"{source}{problem} Name a Jinja chat template, or a chat model.")
    return template


def _read(source: str, config: RunConfig) -> str:
    if not (path := Path(source)).is_file():
        chat = load_chat(locate_model(source, needs_config=False), config)
        if not chat.has_template:
            raise InputError(f"{source} has no chat template. Name an instruction-tuned model.")
        return str(chat.tokenizer.get_chat_template())
    try:
        text = path.read_text("utf-8-sig")
        return str(json.loads(text)["chat_template"]) if path.suffix == ".json" else text
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: gives no chat_template ({first_line(error)}).") from None


def _problem(folder: Path, config: RunConfig, template: str) -> str | None:
    if not template.strip():
        return ": is empty."
    try:
        prompt = load_chat(folder, config, template).render([QUESTION], add_generation_prompt=True)
    except TemplateSyntaxError as error:
        return f":{error.lineno}: {first_line(error).rstrip('.')}."
    except Exception:  # It may need more than this made-up turn. The rows will tell.
        return None
    return None if QUESTION["content"] in prompt else ": does not write the user's message."
