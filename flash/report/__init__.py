"""`flash runs report`: runs as one HTML file that needs nothing else."""
