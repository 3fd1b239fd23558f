"""One side of a chat, as a client of the server."""

from collections.abc import Iterator
from typing import Any

import openai
from httpx import HTTPError

from flash.data.prompts import Message
from flash.errors import InputError, RunError, first_line


class Conversation:
    def __init__(self, url: str, key: str, model: str, sampling: dict[str, Any]) -> None:
        self.model, self.was_cut_off = model, False
        self.messages: list[Message] = []
        self._sampling = sampling
        # The server is on this machine, whatever proxy is set.
        http = openai.DefaultHttpxClient(trust_env=False)
        self._client = openai.OpenAI(
            base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http
        )

    def reply(self, text: str) -> Iterator[str]:
        """The answer, piece by piece. One that fails or is abandoned leaves the history alone."""
        messages: list[Any] = [*self.messages, {"role": "user", "content": text}]
        answer = ""
        try:
            with self._client.chat.completions.create(
                model=self.model, messages=messages, stream=True, extra_body=self._sampling
            ) as stream:
                for choice in (choice for chunk in stream for choice in chunk.choices):
                    self.was_cut_off = choice.finish_reason == "length"
                    answer += (piece := choice.delta.content or "")
                    yield piece
        except openai.APIStatusError as error:
            refusal = error.body if isinstance(error.body, dict) else {}
            raise InputError(refusal.get("message", error.response.text)) from None
        except UnicodeEncodeError as error:
            raise InputError(f"The message is not valid text: {error}") from None
        except (openai.APIConnectionError, HTTPError, ValueError) as error:
            raise RunError(f"The server's answer broke off: {first_line(error)}") from None
        except openai.APIError as error:
            raise RunError(f"The server failed: {error.body}") from None
        self.messages = [*messages, {"role": "assistant", "content": answer}]
