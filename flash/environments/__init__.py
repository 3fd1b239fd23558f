"""Rewards, environments and tools: loading the user's code and running it in worker processes."""

from flash.environments.interface import Environment, tool

__all__ = ["Environment", "tool"]
