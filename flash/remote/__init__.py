"""Runs a run on another machine. docs/workers.md describes the parts, and how they meet."""
