"""Measures, plans and starts a run, here or elsewhere, and resumes it."""
