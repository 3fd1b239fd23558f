"""The `data` section."""

from pydantic import JsonValue

from flash.config.fields import Section, Text


class DataConfig(Section):
    """The rows to learn from, and how a row becomes a prompt."""

    train: Text
    """A JSONL or JSON file, or the name of a Hub dataset."""
    eval: Text | None = None
    """Held-out rows, measured before, during and after training."""
    subset: Text | None = None
    """The configuration of a Hub dataset, such as `main`."""
    split: Text = "train"
    """The split that a Hub dataset in `train` is read from."""
    eval_split: Text = "test"
    """The split that a Hub dataset in `eval` is read from."""
    prompt_column: Text | None = None
    """The column with the prompt. Unset: `prompt`, `messages`, `question` or `input`."""
    system_prompt: Text | None = None
    """Put before every conversation that has no system message of its own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Passed to the model's chat template, such as `{enable_thinking: false}`."""
