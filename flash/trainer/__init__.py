"""The update: passes, packing, log-probabilities and the optimizer."""
