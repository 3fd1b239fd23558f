"""Scores a run's stored completions again, with no model. It never writes to the run."""
