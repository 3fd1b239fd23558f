"""The training loop, which every algorithm and backend shares."""
