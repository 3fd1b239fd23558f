"""A teacher's or a judge's server: its address, key and time limit, around openai's client."""

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import httpx

from flash.errors import InputError, first_line
from flash.redact import MARK, redact
from flash.teachers.replies import read_error
from flash.teachers.waits import MOST_WAIT_SECONDS, MOST_WAITS, Wait, asked_wait, waits

if TYPE_CHECKING:
    from openai import AsyncOpenAI

Result = TypeVar("Result")
_LONGEST_QUOTE = 300
_ROUTE = re.compile(r"(/chat)?/completions$|(?<=/v1)/chat$")
_VERSION = re.compile(r"/v\d")


class NoAnswer(Exception):
    """Its message completes 'the teacher ...', and is safe to show."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status is None or _may_pass(self.status)


class _Http(httpx.AsyncClient):
    """Sends each of openai's tries. A wait that the server asks for is part of the same try."""

    def __init__(self, key: Callable[[], str], seconds: float, name: str) -> None:
        # Following a redirect would hand the prompts, and perhaps the key, to another host.
        super().__init__(follow_redirects=False, limits=httpx.Limits(max_connections=None))
        self._key, self._seconds, self._name = key, seconds, name

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        asked: list[float] = []
        while True:
            response = await self._send_once(request, **options)
            if not _may_pass(response.status_code) or not (seconds := asked_wait(response.headers)):
                return response
            asked.append(seconds)
            if len(asked) > MOST_WAITS or sum(asked) > MOST_WAIT_SECONDS:
                response.headers["x-should-retry"] = "false"  # openai's client obeys this.
                return response
            await response.aclose()
            message = (
                f"{self._name} answered {response.status_code}, and asks for a wait of "
                f"{seconds:,.4g} s. Flash waits, and no time limit counts that."
            )
            waits.announce(Wait(time.time() + seconds, message))
            await asyncio.sleep(seconds)

    async def _send_once(self, request: httpx.Request, **options: Any) -> httpx.Response:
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
        self._bases, self._section = _base_urls(url, section), section
        self._key_variable = api_key_env
        self._timeout_seconds = timeout_seconds
        self._loop: asyncio.AbstractEventLoop | None = None
        self._client: AsyncOpenAI | None = None
        self._starting = threading.Lock()

    @property
    def shown_url(self) -> str:
        return str(self._bases[0].copy_with(userinfo=b"", query=None))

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
        """Posts the payload, or gets the path if there is none. An answer settles the base."""
        failures = []
        for base in self._bases:
            try:
                body = await self._fetch_from(base, path, payload, retries)
            except NoAnswer as failure:
                # Gateways refuse a path that they lack with all kinds of status.
                if failure.may_pass:
                    raise
                failures.append(failure)
            else:
                self._bases = [base]
                return body
        raise min(failures, key=lambda failure: failure.status in (404, 405))

    async def _fetch_from(
        self, base: httpx.URL, path: str, payload: dict[str, Any] | None, retries: int
    ) -> bytes:
        # Late, since it takes a second that a run with no server need not spend.
        import openai

        if self._client is None:
            role = "teacher" if self._section == "teacher" else "judge"
            name = f"The {role} at {base.netloc.decode()}"
            http: Any = _Http(self._key, self._timeout_seconds, name)
            self._client = openai.AsyncOpenAI(
                api_key="unused", base_url=self.shown_url, http_client=http
            )
        url = str(base.copy_with(path=f"{base.path.rstrip('/')}/{path}"))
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
            if _may_pass(error.status_code) and (seconds := asked_wait(response.headers)):
                reason += (
                    f" and asks for a wait of {seconds:,g} s, but Flash waits at most "
                    f"{MOST_WAITS} times and {MOST_WAIT_SECONDS:,} s for one request"
                )
            raise NoAnswer(reason, error.status_code) from None

    def _key(self) -> str:
        return os.environ.get(self._key_variable, "").strip() if self._key_variable else ""


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # On leaving, the runner cancels what remains and closes the loop.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


def _may_pass(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _base_urls(url: str, section: str) -> list[httpx.URL]:
    """Where the API's routes may begin, the likelier first."""
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise InputError(
            f"{section}.url is not a web address. It should look like http://localhost:8000/v1."
        )
    written = parsed.path.rstrip("/")
    path = _ROUTE.sub("", written)
    if path.endswith("/v1"):
        paths = [path]
    elif path != written or _VERSION.search(path):
        paths = [path, f"{written}/v1"]
    else:
        paths = [f"{path}/v1", path]
    return [parsed.copy_with(path=one) for one in paths]
