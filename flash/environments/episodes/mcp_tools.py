"""The tools of an MCP server."""

import os
import re
import sys
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters

from flash.config.paths import is_script, server_words
from flash.environments.episodes.tools import BadCall, Tool
from flash.errors import InputError, first_line
from flash.redact import redact
from flash.snapshot import hooks, script


async def server_tools(server: str, stack: AsyncExitStack) -> list[Tool]:
    """The connection lasts as long as `stack`."""
    try:
        client = await stack.enter_async_context(_client(server))
        pages = [await client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise InputError(
            f"The MCP server {redact(server)} gave no tools: {first_line(error)}. Check that it "
            "runs by itself, and its entry in tools.mcp."
        ) from None
    return [
        Tool(one.name, one.description or "", one.input_schema, partial(_call, client, one.name))
        for page in pages
        for one in page.tools
    ]


def _client(server: str) -> Client:
    if server.startswith(("http://", "https://")):
        return Client(server, keep_open_on_network_error=True)
    words = server_words(server)
    is_python = server.endswith(".py") and (words == [server] or Path(server).is_file())
    command, *arguments = _from_snapshot([sys.executable, server] if is_python else words)
    return Client(StdioServerParameters(command=command, args=arguments, env=dict(os.environ)))


def _from_snapshot(words: list[str]) -> list[str]:
    """Only Python can run a copy as if it were in the original's place."""
    if (snapshot := hooks.installed()) is None:
        return words
    if re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        first = next((n for n, word in enumerate(words) if n and word not in ("-u", "-B")), 0)
        file = Path(words[first])
        if words[first] == "-m" and words[first + 1 :]:
            package = Path(*words[first + 1].split("."))
            files = (package / "__main__.py", Path(f"{package}.py"))
            file = next((one for one in files if one.is_file() or snapshot.holds(one)), file)
        if file.suffix == ".py" and (file.is_file() or snapshot.holds(file)):
            return [*words[:first], script.__file__, *words[first:]]
    changed = set(map(str, snapshot.changed()))
    return [str(snapshot.keep_code(Path(w))) if is_script(w) and w in changed else w for w in words]


async def _call(client: Client, name: str, /, **arguments: Any) -> Any:
    result = await client.call_tool(name, arguments)
    text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
    if result.is_error:
        raise BadCall(text)
    return text if result.content else result.structured_content
