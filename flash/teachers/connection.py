"""A teacher's or a judge's server: its address, key and time limit, around openai's client."""

import asyncio
import os
import re
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import httpx

from flash.errors import InputError, first_line
from flash.redact import MARK, redact
from flash.teachers.replies import read_error

if TYPE_CHECKING:
    from openai import AsyncOpenAI

Result = TypeVar("Result")
_LONGEST_QUOTE = 300
_API_PATH = re.compile(r"(/v1(/chat)?(/completions)?)?$")


class NoAnswer(Exception):
    """Its message completes 'the teacher ...', and is safe to show."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500


class _Http(httpx.AsyncClient):
    """Sends each of openai's tries."""

    def __init__(self, key: Callable[[], str], seconds: float) -> None:
        # Following a redirect would hand the prompts, and perhaps the key, to another host.
        super().__init__(follow_redirects=False, limits=httpx.Limits(max_connections=None))
        self._key, self._seconds = key, seconds

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        # openai adds headers from the OPENAI_* variables, which are not meant for this server.
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if (key := self._key()) else {}
        own = self.build_request(
            request.method, request.url, content=request.content, headers=headers, timeout=None
        )
        try:
            # httpx's time limits apply to each read, so a trickling reply would outlast them.
            async with asyncio.timeout(self._seconds):
                return await super().send(own, **options)
        except TimeoutError:
            raise httpx.ReadTimeout("timed out") from None
        except OSError as error:
            raise httpx.ConnectError(first_line(error)) from None


class Connection:
    """Runs an event loop of its own, because only cancelling a task limits a whole request."""

    def __init__(
        self, url: str, api_key_env: str | None, timeout_seconds: float, section: str = "teacher"
    ) -> None:
        """Messages name the config's keys as being in `section`."""
        self._base, self._section = _base_url(url, section), section
        self.shown_url = str(self._base.copy_with(userinfo=b"", query=None))
        self._key_variable = api_key_env
        self._timeout_seconds = timeout_seconds
        self._loop: asyncio.AbstractEventLoop | None = None
        self._client: AsyncOpenAI | None = None
        self._starting = threading.Lock()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            # Ctrl-C must not leave requests running.
            future.cancel()

    def close(self) -> None:
        if self._client is not None:
            self.run(self._client.close())
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop = self._client = None

    def key_problem(self) -> str | None:
        key = self._key()
        if self._key_variable is None or (key and key.isascii() and key.isprintable()):
            return None
        # A key pasted in place of the variable's name must not be shown.
        is_name = re.fullmatch(r"[A-Z_][A-Z0-9_]*", self._key_variable)
        variable = f"the variable {self._key_variable}" if is_name else "a variable"
        state = "holds characters that no key has" if key else "is not set"
        return (
            f"{self._section}.api_key_env names {variable}, which {state}. Export the key under "
            f"that name, or remove {self._section}.api_key_env if the server needs none."
        )

    def quote(self, text: str) -> str:
        """A server's own words, made safe and short. Some repeat the key that they refuse."""
        if key := self._key():
            text = text.replace(key, MARK)
        return " ".join(redact(text).split())[:_LONGEST_QUOTE].rstrip(".")

    async def fetch(self, path: str, payload: dict[str, Any] | None, retries: int) -> bytes:
        """Posts the payload, or gets the path if there is none."""
        # Late, since it takes a second that a run with no server need not spend.
        import openai

        if self._client is None:
            http: Any = _Http(self._key, self._timeout_seconds)
            self._client = openai.AsyncOpenAI(
                api_key="unused", base_url=self.shown_url, http_client=http
            )
        url = str(self._base.copy_with(path=f"{self._base.path}/{path}"))
        send = self._client.get if payload is None else partial(self._client.post, body=payload)
        try:
            return await send(url, cast_to=bytes, options={"max_retries": retries})
        except openai.APITimeoutError:
            limit = f"{self._section}.timeout_seconds={self._timeout_seconds:g}"
            raise NoAnswer(f"did not answer within {limit}") from None
        except openai.APIConnectionError as error:
            cause = self.quote(first_line(error.__cause__ or error))
            raise NoAnswer(f"could not be reached ({cause})") from None
        except openai.APIStatusError as error:
            response = error.response
            if response.has_redirect_location:
                said = f"a redirect to {response.headers['location']}"
            else:
                said = read_error(response.content) or response.reason_phrase
            reason = f"answered {error.status_code} ({self.quote(said)})"
            raise NoAnswer(reason, error.status_code) from None

    def _key(self) -> str:
        return os.environ.get(self._key_variable, "").strip() if self._key_variable else ""


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # On leaving, the runner cancels what remains and closes the loop.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


def _base_url(url: str, section: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise InputError(
            f"{section}.url is not a web address. It should look like http://localhost:8000/v1."
        )
    return parsed.copy_with(path=_API_PATH.sub("/v1", parsed.path.rstrip("/"), count=1))
