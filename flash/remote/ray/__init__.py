"""A Ray cluster, through its Jobs API."""
