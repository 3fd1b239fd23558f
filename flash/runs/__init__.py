"""The run directory, and supervising the process that writes it."""
