"""The `data` section."""

from pydantic import Field, JsonValue

from flash.config.fields import Float, Int, Section, Text


class DataConfig(Section):
    """The rows to learn from, and how a row becomes a conversation."""

    train: Text
    """A JSONL, JSON, CSV, TSV, Parquet, xlsx or text file, which may be gzipped; a pattern such
    as `parts/*.jsonl`; the name of a Hub dataset; or `reasoning-gym:TASK`, which is the default
    when `environment` names that task."""
    eval: Text | None = None
    """Held-out rows, measured before, during and after training."""
    eval_fraction: Float | None = Field(None, gt=0, lt=1)
    """In place of `eval`, hold out this share of `train`'s rows."""
    eval_seed: Int = Field(0, ge=0, lt=2**31)
    """Chooses the rows that `eval_fraction` holds out. `train.seed` has no say in that."""
    subset: Text | None = None
    """The configuration of a Hub dataset, such as `main`."""
    split: Text = "train"
    """The split that a Hub dataset in `train` is read from."""
    eval_split: Text = "test"
    """The split that a Hub dataset in `eval` is read from."""
    sheet: Text | None = None
    """The sheet of an xlsx workbook. Unset: the one that has the rows."""
    columns: dict[Text, Text] = {}
    """New columns, each with the column or nested field it is read from, such as
    `{prompt: instruction, completion: instances.0.output}`."""
    prompt_column: Text | None = None
    """The column with the prompt. Unset: it is found by its name, such as `question`."""
    system_prompt: Text | None = None
    """Put before every conversation that has no system message of its own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Passed to the model's chat template, such as `{enable_thinking: false}`."""
    image_processor_kwargs: dict[str, JsonValue] = {}
    """Passed to the model's image processor, to bound an image's tokens: SmolVLM takes
    `{do_image_splitting: false}`, and Qwen-VL `{max_pixels: 200704}`."""
    ignore_image_column: bool = False
    """Treat a column named `image` or `images` like any other, and show the model text alone."""
