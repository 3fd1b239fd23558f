"""`flash eval`: an adapter against a baseline, on the same rows and seeds."""
