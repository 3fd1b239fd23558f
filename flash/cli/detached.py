"""The process that `--detach` leaves behind."""

import sys

from flash.cli.app import run_command
from flash.cli.detach import serve

if __name__ == "__main__":
    run_command(lambda: serve(int(sys.argv[1])))
