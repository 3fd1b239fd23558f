#!/bin/sh
# Makes the worker image's Python environment: install-stack.sh FOLDER PINS
set -eu
python3 -m venv "$1"
"$1/bin/pip" install --quiet --no-cache-dir uv
# The pins are the whole closure. Without bytecode, every process would start seconds later.
"$1/bin/uv" pip install --no-cache --compile-bytecode --no-deps --python "$1/bin/python" -r "$2"
"$1/bin/pip" uninstall --quiet --yes uv
