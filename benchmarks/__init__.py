"""Measurements. docs/performance.md gives the commands, the method and the results."""
