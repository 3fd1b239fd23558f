"""Rewards: loading the user's function and running it in worker processes."""
