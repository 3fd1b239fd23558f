"""What to learn: the config's schema, and loading it from files and the command line."""
