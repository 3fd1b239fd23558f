"""Lets vLLM's chat route sample from a prompt that Flash wrote.

Its own rendering differs from training's for tools, and for gpt-oss replaces the template with
harmony, which downloads a vocabulary. Its routes that take tokens take no images.
"""

from copy import copy
from types import SimpleNamespace
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from flash.engines.interface import PROMPT_KEY


class GivenPrompts:
    """Middleware, since vLLM builds its app and serves it in one call."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            state = scope["app"].state
            self._own, state.openai_serving_chat = state.openai_serving_chat, self
        await self._app(scope, receive, send)

    async def create_chat_completion(self, request: Any, raw_request: Request) -> Any:
        handler = self._own
        if prompt := raw_request.scope.get(PROMPT_KEY):

            async def render_chat(request: Any) -> tuple[list[Any], list[Any]]:
                return [], await self._own.openai_serving_render.preprocess_cmpl(request, [prompt])

            handler = copy(handler)
            handler.parser_cls = None
            handler.openai_serving_render = SimpleNamespace(render_chat=render_chat)
        return await handler.create_chat_completion(request, raw_request)
