"""Flash: from a short config to a trained LoRA adapter."""

from flash.environments import Environment, tool

__all__ = ["Environment", "tool"]
__version__ = "0.1.0"
