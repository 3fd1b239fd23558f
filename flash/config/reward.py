"""The `reward` section."""

from pydantic import Field

from flash.config.fields import Float, Section


class RewardConfig(Section):
    """How the environment's reward is run."""

    timeout_seconds: Float = Field(60.0, gt=0, le=86_400)
    """A reward that takes longer over one completion is ended, and counts as an error."""
