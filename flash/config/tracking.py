"""The `tracking` section."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from flash.config.fields import Float, Section, Text

Tracker = Literal["wandb", "tensorboard", "mlflow"]


class TrackingConfig(Section):
    """Where a copy of the metrics goes. See [trackers](trackers.md)."""

    to: Annotated[
        list[Tracker], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = []
    """Any of `wandb`, `tensorboard` and `mlflow`. Each is an extra of the same name."""
    project: Text = "flash"
    """W&B's project, and MLflow's experiment."""
    name: Text | None = None
    """The run's name there. Unset: that of its directory."""
    finish_seconds: Float = Field(60.0, ge=0, le=86_400)
    """How long trackers get to send what is left, once the run has ended."""
