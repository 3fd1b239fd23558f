"""What a rented machine runs. When this ends, the machine is released."""

import os
import sys

from flash.errors import FlashError
from flash.redact import redact
from flash.remote.host import host, take_secrets
from flash.remote.store import open_store


def main(storage: str, job: str, *secrets: str) -> int:
    # SIGTERM is left to kill this process: it may mean a pre-emption, which must not end the run.
    take_secrets({name: os.environ[name] for name in secrets})
    try:
        return host(open_store(storage), job).code
    except FlashError as error:
        print(redact(str(error)))
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
