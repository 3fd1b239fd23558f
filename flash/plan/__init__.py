"""The capability layer: model shape, GPU and workload in, settings out. Pure functions."""
