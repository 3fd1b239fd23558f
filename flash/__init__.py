"""Flash: from a short config to a trained LoRA adapter."""

__version__ = "0.1.0"
