"""The socket that a server answers on. vLLM's own would share a port that is already in use."""

import ipaddress
import os
import socket

from flash.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "the host is unknown"
        raise InputError(
            f"Cannot listen on {host}:{port} ({cause}). Choose another --host or --port; "
            "--port 0 takes any that is free."
        ) from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def is_private(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
