"""The run directory, and the trackers that copy from it."""
