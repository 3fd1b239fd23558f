"""Hosts the episodes of Environment classes and tools, many to a worker process."""
