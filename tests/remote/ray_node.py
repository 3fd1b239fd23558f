"""One node, started as ray.cluster_utils does, with a dashboard that serves only jobs and state.

Even with usage statistics off, the full one asks cloud metadata addresses which cloud this is, and
reports that they are off.
"""

import json
import signal
import sys

from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams

start_process = services.start_ray_process


def start_with_few_modules(command, process_type, *arguments, **options):
    if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
        command = [*command, "--modules-to-load=JobHead,NodeHead,StateHead"]
    else:
        assert not any(word.endswith("dashboard.py") for word in command)
    return start_process(command, process_type, *arguments, **options)


services.start_ray_process = start_with_few_modules
parameters = json.loads(sys.argv[1])
is_head = "gcs_address" not in parameters
node = Node(RayParams(**parameters), head=is_head)
if is_head:
    utils.write_ray_address(node.gcs_address, parameters["temp_dir"])
signal.pause()
