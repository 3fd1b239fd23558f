"""A child process's life: starting it, watching it, and stopping it."""
