"""Every change to another library's behaviour that no extension point allows."""

import inspect

import ray

from flash.errors import RunError


def skip_ray_dashboard() -> None:
    """Even with the dashboard and usage statistics off, Ray starts the dashboard's process, waits
    for it, and has it ask cloud metadata addresses which cloud this is."""
    services, node = ray._private.services, ray._private.node.Node
    caller = inspect.getsource(node.start_api_server)
    expected = ("ray._private.services.start_api_server(", "if process_info is not None:")
    if not all(line in caller for line in expected):
        raise RunError(
            f"Ray {ray.__version__} starts differently from the release Flash is tested with. "
            "Install the versions in requirements/gpu.txt."
        )
    services.start_api_server = lambda *_, **__: ("", None)
