"""One side of a chat, as a client of the server."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, Literal

import openai
from httpx import HTTPError

from flash.data.prompts import Message
from flash.errors import InputError, RunError, first_line

if TYPE_CHECKING:
    from flash.serving.tools import Tools

Piece = tuple[Literal["answer", "reasoning", "tools"], str]


class Conversation:
    def __init__(
        self,
        url: str,
        key: str,
        model: str,
        sampling: dict[str, Any],
        tools: "Tools | None" = None,
    ) -> None:
        self.model, self.tools = model, tools
        self.was_cut_off = self.ran_out_of_turns = False
        self.messages: list[Message] = []
        self._fields = sampling | ({"tools": tools.schemas} if tools else {})
        # The server is on this machine, whatever proxy is set.
        http = openai.DefaultHttpxClient(trust_env=False)
        self._client = openai.OpenAI(
            base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http
        )

    def reset(self) -> None:
        self.messages = []
        if self.tools:
            self.tools.close()

    def reply(self, text: str) -> Iterator[str]:
        """The answer alone."""
        return (piece for kind, piece in self.pieces(text) if kind == "answer")

    def pieces(self, text: str) -> Iterator[Piece]:
        """All that follows the text. If it fails or is abandoned, the history is left alone."""
        messages: list[Message] = [*self.messages, {"role": "user", "content": text}]
        self.ran_out_of_turns = False
        for _ in range(self.tools.most_turns if self.tools else 1):
            turn = yield from self._turn(messages)
            messages.append(turn)
            if not (self.tools and "tool_calls" in turn):
                break
            results = self.tools.use(messages)
            for call, result in zip(turn["tool_calls"], results, strict=True):
                yield (
                    "tools",
                    "{name}({arguments}) -> {0}\n".format(result["content"], **call["function"]),
                )
            messages += results
        else:
            # Some templates refuse a question that follows a result.
            self.ran_out_of_turns = True
            messages.append({"role": "assistant", "content": ""})
        self.messages = messages

    def _turn(self, messages: list[Any]) -> Generator[Piece, None, Message]:
        answer, reasoning, calls = "", "", []
        try:
            with self._client.chat.completions.create(
                model=self.model, messages=messages, stream=True, extra_body=self._fields
            ) as stream:
                for choice in (choice for chunk in stream for choice in chunk.choices):
                    self.was_cut_off = choice.finish_reason == "length"
                    delta: dict[str, Any] = choice.delta.to_dict()
                    calls += delta.get("tool_calls", [])  # Each comes whole.
                    if piece := delta.get("reasoning"):
                        reasoning += piece
                        yield "reasoning", piece
                    if piece := delta.get("content"):
                        answer += piece
                        yield "answer", piece
        except openai.APIStatusError as error:
            refusal = error.body if isinstance(error.body, dict) else {}
            raise InputError(refusal.get("message", error.response.text)) from None
        except UnicodeEncodeError as error:
            raise InputError(f"The message is not valid text: {error}") from None
        except (openai.APIConnectionError, HTTPError, ValueError) as error:
            raise RunError(f"The server's answer broke off: {first_line(error)}") from None
        except openai.APIError as error:
            raise RunError(f"The server failed: {error.body}") from None
        thought = {"reasoning_content": reasoning} if reasoning else {}
        called = {"tool_calls": calls} if calls else {}
        return {"role": "assistant", "content": answer} | thought | called
