"""Inference engines: generation, and taking new weights."""
