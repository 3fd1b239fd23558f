"""The built-in rewards. Each module's `load(part, key)` gives its Scorer."""
