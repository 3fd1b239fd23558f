"""`flash plan`."""

from flash import launch
from flash.config.load import LoadedConfig
from flash.display.output import print_json
from flash.display.plan import plan_json, print_plan


def show_plan(loaded: LoadedConfig, as_json: bool) -> None:
    planned, rental = launch.plan(loaded)
    if as_json:
        print_json(plan_json(planned, rental))
    else:
        print_plan(planned, rental)
