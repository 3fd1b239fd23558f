"""What to learn: the config's schema, and loading it from files and the command line."""

from pathlib import Path

# Here, so that listing runs need not load the schema.
RUNS_FOLDER = Path("runs")
