"""Backends generate and update. Everything else about a run is shared."""
