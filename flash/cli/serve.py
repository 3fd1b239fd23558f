"""`flash serve`."""

import os
from contextlib import ExitStack

from flash.display.output import say, table
from flash.display.progress import waiting
from flash.errors import InputError
from flash.launch.trained import Trained
from flash.redact import keep_secret
from flash.serving.server import Options, serving
from flash.serving.spec import BASE

DEFAULT_KEY_VARIABLE = "FLASH_API_KEY"


def read_key(variable: str | None) -> str:
    """From the environment, since a command line is open to every user of the machine."""
    keep_secret(variable)
    key = os.environ.get(variable or DEFAULT_KEY_VARIABLE, "").strip()
    if variable and not key:
        # Its value is not repeated, since it may be the key itself.
        raise InputError(
            "--api-key-env names no variable that is set. Give it the name of the environment "
            "variable that holds the key, not the key."
        )
    return key


def serve_forever(trained: Trained, options: Options) -> None:
    with ExitStack() as stack:
        with waiting("reading the model") as observe:
            server = stack.enter_context(serving(trained, options, observe))
        say(f"Serving at {server.url}, with {server.engine}. Ctrl-C stops it.", "bold green")
        table(
            [
                ("  Models", f"{server.model} (the adapter), {BASE}"),
                ("  Key", "required" if options.key else "none"),
            ]
        )
        server.wait()
