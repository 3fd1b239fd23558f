"""The nodes of a Ray cluster that this process's run has reserved."""

import json
import os

CLUSTER_VARIABLE = "FLASH_RAY_CLUSTER"
"""On several nodes: the cluster's address, and the namespace and names of the GPUs reserved."""


def hosting_nodes() -> int:
    cluster = os.environ.get(CLUSTER_VARIABLE)
    return len(json.loads(cluster)["groups"]) if cluster else 1
