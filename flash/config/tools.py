"""The `tools` section."""

from pydantic import Field

from flash.config.fields import Float, Int, Section, Texts


class ToolsConfig(Section):
    """What the model may call in an [episode](environments.md), beside an Environment's own."""

    functions: Texts = []
    """`file.py` for all its public functions, or `file.py:function`."""
    mcp: Texts = []
    """MCP servers, each a Python file, a command, or the URL of one that is running."""
    timeout_seconds: Float = Field(30.0, gt=0, le=86_400)
    """A call that takes longer is answered with an error."""
    max_output_characters: Int = Field(2000, ge=1)
    """A longer result is cut here, and says so."""
