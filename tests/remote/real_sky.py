"""Runs in SkyPilot's own Python: its real command line, cut off from its server and the network."""

import json
import sys
from unittest.mock import patch


def no_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "subprocess.Popen"):
        raise RuntimeError(f"{event} was tried: {arguments}")


sys.addaudithook(no_network)

from sky.catalog.common import InstanceTypeInfo  # noqa: E402
from sky.client.cli import command  # noqa: E402
from sky.jobs.state import ManagedJobStatus  # noqa: E402
from sky.schemas.api.responses import ManagedJobRecord  # noqa: E402
from sky.utils.controller_utils import Controllers  # noqa: E402

seen = {}


def launch(dag, name, *_, **options):
    (task,) = dag.tasks
    (resources,) = task.resources
    seen["launch"] = {
        "name": name,
        "asks": options["_need_confirmation"],
        "run": task.run,
        "envs": task.envs,
        "secrets": {key: value.get_secret_value() for key, value in task.secrets.items()},
        "resources": resources.to_yaml_config(),
        "runpod_user": resources.docker_username_for_runpod,
    }
    return [7], None


def queue(fields, refresh, **_):
    job = {"job_id": 7, "job_name": "a", "status": "FAILED_SETUP", "failure_reason": "A reason."}
    seen["restarts_the_controller"] = refresh
    records = [ManagedJobRecord(**{key: job[key] for key in job if key in fields})]
    return records, command.cli_utils.QueueResultVersion.V1


offer = InstanceTypeInfo("AWS", "g6.xlarge", "L4", 1.0, 4, 24, 16, 0.8, float("nan"), "us-east-1")
with (
    patch.object(command.sdk, "stream_and_get", lambda answer, **_: answer),
    patch.object(command.common_utils, "get_git_commit", lambda _=None: None),
    patch.object(command.sdk, "get", lambda answer: answer),
    patch.object(command.sdk, "enabled_clouds", lambda: ["aws"]),
    patch.object(command.sdk, "check", lambda **_: {"default": {"AWS": ["compute", "storage"]}}),
    patch.object(command.sdk, "list_accelerators", lambda **_: {"L4": [offer]}),
    patch.object(command.managed_jobs, "launch", launch),
    patch.object(command.managed_jobs, "cancel", lambda name, **_: seen.update(cancelled=name)),
    patch.object(command.managed_jobs, "pool_status", lambda **_: None),
    patch.object(command.cli_utils, "get_managed_job_queue", queue),
    patch.object(command.server_common, "is_api_server_local", lambda: True),
):
    from click.testing import CliRunner

    outputs = []
    for words in json.loads(sys.argv[1]):
        result = CliRunner().invoke(command.cli, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        outputs.append(result.output)

seen["no_controller"] = Controllers.JOBS_CONTROLLER.value.default_hint_if_non_existent
seen["ended"] = {status.value: status.is_terminal() for status in ManagedJobStatus}
print(json.dumps(seen | {"outputs": outputs}))
