"""Copies a run's metrics to W&B, TensorBoard or MLflow, each from a process of its own."""
