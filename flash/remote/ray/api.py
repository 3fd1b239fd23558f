"""Ray's REST API, which the dashboard serves. This side needs no Ray installed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from flash.errors import first_line
from flash.remote.store import Unreachable

TIMEOUT = httpx.Timeout(30.0, connect=5.0)
# The answer to an upload or a submission comes only when the head has dealt with it.
SLOW_TIMEOUT = httpx.Timeout(120.0, connect=5.0)
_TOKEN_PLACES = "RAY_AUTH_TOKEN, the file that RAY_AUTH_TOKEN_PATH names, or ~/.ray/auth_token"


def package_name(job: str, name: object) -> str:
    return f"_ray_pkg_{job}-{name}.zip"


class RayApi:
    def __init__(self, address: str) -> None:
        self.address = address
        self._client = httpx.Client(timeout=TIMEOUT)

    def check(self) -> None:
        if "ray_version" not in self._json(self._ask("GET", "version")):
            raise self._not_ray()

    def nodes(self) -> list[dict[str, float]]:
        """Each live node's resources."""
        reply = self._json(self._ask("GET", "v0/nodes", params={"detail": 1, "limit": 10_000}))
        nodes = reply["data"]["result"]["result"]
        return [node["resources_total"] for node in nodes if node["state"] == "ALIVE"]

    def upload(self, package: str, data: bytes) -> None:
        """Into the head's memory. No route of this API reads it back."""
        self._ask("PUT", f"packages/gcs/{package}", content=data, timeout=SLOW_TIMEOUT)

    def let_expire(self, package: str) -> None:
        """Asking for a package has Ray drop it ten minutes later, if no job has taken it."""
        self._ask("GET", f"packages/gcs/{package}", may_lack=True)

    def submit(self, request: dict[str, Any]) -> None:
        self._ask("POST", "jobs/", json=request, timeout=SLOW_TIMEOUT)

    def job(self, job: str) -> dict[str, Any] | None:
        reply = self._ask("GET", f"jobs/{job}", may_lack=True)
        # A proxy with nothing behind it answers 404 too, which says nothing about the job.
        if reply.status_code == 404 and job not in reply.text:
            raise self._not_ray()
        return None if reply.status_code == 404 else self._json(reply)

    def stop(self, job: str) -> None:
        self._ask("POST", f"jobs/{job}/stop", may_lack=True)

    def read_file(self, node: str, name: str) -> bytes | None:
        """One from the node's log folder."""
        query = {"node_id": node, "filename": name, "lines": -1, "timeout": 3600}
        # Now and then Ray sends nothing where it means "no such file". No stored file is empty.
        for _ in range(2):
            reply = self._ask("GET", "v0/logs/file", params=query, may_lack=True)
            if not reply.is_success or reply.content:
                break
        return reply.content if reply.is_success and reply.content else None

    def _ask(
        self, method: str, route: str, may_lack: bool = False, **options: Any
    ) -> httpx.Response:
        try:
            reply = self._client.request(
                method, f"{self.address.rstrip('/')}/api/{route}", **options
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unreachable(
                f"The Ray cluster at {self.address} does not answer ({first_line(error)}). Check "
                "the address, and that its dashboard port is open or forwarded."
            ) from None
        # Only when asked for: a cluster without authentication refuses any token.
        if reply.status_code == 401 and "Authorization" not in self._client.headers:
            if token := _token():
                # Kubernetes' proxy takes the usual header for itself.
                for header in ("Authorization", "X-Ray-Authorization"):
                    self._client.headers[header] = f"Bearer {token}"
                return self._ask(method, route, may_lack, **options)
            raise Unreachable(
                f"The Ray cluster at {self.address} wants a token. Put it in {_TOKEN_PLACES}."
            )
        if reply.status_code in (401, 403):
            raise Unreachable(
                f"The Ray cluster at {self.address} refuses the token. Put the one that "
                f"'ray get-auth-token' prints on its head in {_TOKEN_PLACES}."
            )
        if reply.is_success:
            return reply
        if may_lack and (reply.status_code == 404 or "file is not found" in reply.text):
            return reply
        if reply.status_code == 404:
            raise self._not_ray()
        said = (reply.text.strip().splitlines() or [""])[-1][:300]
        raise Unreachable(f"The Ray cluster at {self.address} answers {reply.status_code}: {said}")

    def _json(self, reply: httpx.Response) -> dict[str, Any]:
        try:
            return dict(reply.json())
        except (ValueError, TypeError):
            raise self._not_ray() from None

    def _not_ray(self) -> Unreachable:
        return Unreachable(
            f"What answers at {self.address} is not Ray's dashboard. Its port is usually 8265."
        )


def _token() -> str | None:
    """From the places where Ray looks, in its order."""
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    for path in filter(None, [os.environ.get("RAY_AUTH_TOKEN_PATH"), "~/.ray/auth_token"]):
        with suppress(OSError, UnicodeError):
            token = token or Path(path).expanduser().read_text()
    token = token.strip()
    # Anything else would come back in an error about the header.
    return token if token.isascii() and token.isprintable() else None
