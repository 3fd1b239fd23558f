"""A teacher behind an OpenAI-compatible server that returns prompt log-probabilities."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from flash.config.schema import TeacherConfig
from flash.errors import InputError, RunError, suggest
from flash.teachers.connection import Connection, NoAnswer
from flash.teachers.replies import MalformedReply, read_models, read_scores, read_token_texts
from flash.teachers.scoring import Request, Scored

# Someone is waiting for the probe, and a wrong address stays wrong.
PROBE_RETRIES = 2
# Fewer failures in a row than this may be the requests' own fault.
FEWEST_FAILURES_OF_A_DEAD_SERVER = 3
_MODELS_LISTED = 10
_PROBE_TOKENS = 32
_TOP_K_LIMIT = re.compile(r"greater than max allowed: (\d+)")
_TOKENIZER_FIX = "Set teacher.tokenizer to the Hub name or folder of the served model's tokenizer."


class EndpointTeacher(AbstractContextManager["EndpointTeacher"]):
    def __init__(
        self,
        url: str,
        model: str,
        api_key_env: str | None,
        max_concurrency: int,
        timeout_seconds: float,
        max_retries: int,
    ) -> None:
        self.last_failure: str | None = None
        """Why the latest request that got no answer failed: a sentence without its full stop."""
        self.on_answer: Callable[[], None] = lambda: None
        self._connection = Connection(url, api_key_env, timeout_seconds)
        self._model = model
        self._has_key = api_key_env is not None
        self._max_concurrency = max_concurrency
        self._max_retries = max_retries
        self._slots = asyncio.Semaphore(max_concurrency)

    @property
    def _name(self) -> str:
        return f"The teacher at {self._connection.shown_url}"

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        # A semaphore belongs to the loop that it first waited in.
        self._slots = asyncio.Semaphore(self._max_concurrency)

    def score(self, requests: list[Request], top_k: int) -> list[Scored | None]:
        if problem := self._connection.key_problem():
            raise RunError(problem)
        return self._connection.run(self._score_all(requests, top_k))

    def probe(self, tokenizer: Any, top_k: int) -> int | None:
        """Refuses a server that cannot teach this run. Returns its context length, if it says."""
        if problem := self._connection.key_problem():
            raise InputError(problem)
        request = sample_request(tokenizer)
        retries = min(self._max_retries, PROBE_RETRIES)
        try:
            context = self._served_context(retries)
            body = self._connection.run(self._ask(request, top_k, retries))
            read_scores(body, request, top_k)
        except NoAnswer as failure:
            raise InputError(self._explain(failure)) from None
        except MalformedReply as flaw:
            raise InputError(
                f"{self._name} gave a reply that {flaw}. Set teacher.url to a server that takes "
                "token ids and prompt_logprobs at /v1/completions, as vLLM does."
            ) from None
        if difference := first_difference(tokenizer, request, read_token_texts(body, request)):
            raise InputError(
                f"{self._name} uses another tokenizer: {self._connection.quote(difference)}. "
                f"{_TOKENIZER_FIX}"
            )
        return context

    async def _score_all(self, requests: list[Request], top_k: int) -> list[Scored | None]:
        results: list[Scored | None] = [None] * len(requests)
        patience = max(self._max_concurrency, FEWEST_FAILURES_OF_A_DEAD_SERVER)
        failures_in_a_row = 0

        def abandon_the_rest() -> None:
            for task in tasks:
                task.cancel()

        async def score_one(index: int) -> None:
            nonlocal failures_in_a_row
            try:
                # The slot is held through back-off, so that a busy server gets fewer requests.
                async with self._slots:
                    body = await self._ask(requests[index], top_k, self._max_retries)
                self.on_answer()
                failures_in_a_row = 0
                results[index] = read_scores(body, requests[index], top_k)
            except MalformedReply as flaw:
                self.last_failure = f"{self._name} gave a reply that {flaw}"
            except NoAnswer as failure:
                self.last_failure = f"{self._name} {failure}"
                if failure.status in (401, 403, 404):
                    abandon_the_rest()
                    raise RunError(self._explain(failure)) from None
                failures_in_a_row = failures_in_a_row + 1 if failure.may_pass else 0
                if failures_in_a_row >= patience:
                    abandon_the_rest()

        tasks = [asyncio.create_task(score_one(index)) for index in range(len(requests))]
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        return results

    async def _ask(self, request: Request, top_k: int, retries: int) -> bytes:
        payload = {
            "model": self._model,
            "prompt": request.tokens,
            # The least that vLLM allows.
            "max_tokens": 1,
            "prompt_logprobs": top_k,
            "add_special_tokens": False,
        }
        return await self._connection.fetch("completions", payload, retries)

    def _served_context(self, retries: int) -> int | None:
        try:
            body = self._connection.run(self._connection.fetch("models", None, retries))
        except NoAnswer as failure:
            # A gateway may pass completions on and list no models.
            if failure.status in (403, 404, 405):
                return None
            raise
        served = read_models(body)
        if served and self._model not in served:
            listed = ", ".join(list(served)[:_MODELS_LISTED])
            listed += " and more" if len(served) > _MODELS_LISTED else ""
            fix = suggest(self._model, served, "Set teacher.model to one of them.")
            raise InputError(
                f"{self._name} does not serve teacher.model '{self._model}'. "
                f"It serves: {self._connection.quote(listed)}. {fix}"
            )
        return served.get(self._model)

    def _explain(self, failure: NoAnswer) -> str:
        if failure.status in (401, 403) and self._has_key:
            fix = "It refuses the key: check the variable that teacher.api_key_env names."
        elif failure.status in (401, 403):
            fix = "It wants a key: export one, and set teacher.api_key_env to the variable's name."
        elif failure.status == 404:
            fix = f"Check teacher.url, and that it serves teacher.model '{self._model}'."
        elif limit := _TOP_K_LIMIT.search(str(failure)):
            fix = f"Set opd.top_k to {limit[1]} or less, or raise the server's --max-logprobs."
        elif "out of vocabulary" in str(failure):
            fix = f"It uses another tokenizer. {_TOKENIZER_FIX}"
        elif failure.may_pass:
            fix = "Check teacher.url, and that the server is up and has loaded its model."
        elif failure.status in range(300, 400):
            fix = "Redirects are not followed: set teacher.url to the final address."
        else:
            fix = (
                "Set teacher.url to a server that takes token ids and gives prompt "
                "log-probabilities at /v1/completions, as vLLM does."
            )
        return f"{self._name} {failure}. {fix}"


def connect_teacher(config: TeacherConfig) -> EndpointTeacher:
    assert config.url and config.model
    limits = (config.max_concurrency, config.timeout_seconds, config.max_retries)
    return EndpointTeacher(config.url, config.model, config.api_key_env, *limits)


def sample_request(tokenizer: Any) -> Request:
    """Tokens from all over the vocabulary, since related ones agree at the start."""
    # Added tokens may lie beyond the model's embeddings.
    ordinary = sorted(set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys())
    stride = max(len(ordinary) // _PROBE_TOKENS, 1)
    tokens = [*ordinary[::stride], ordinary[-1]]
    if tokenizer.eos_token_id is not None:
        tokens.append(tokenizer.eos_token_id)
    return Request(tokens, 1)


def first_difference(tokenizer: Any, request: Request, texts: list[str | None]) -> str | None:
    """Where a server reads token ids otherwise than the tokenizer does."""
    for token, text in zip(request.tokens[request.start :], texts, strict=True):
        # Servers differ over leading spaces, and mend a part of a character from its context.
        theirs, ours = (text or "").strip(), tokenizer.decode([token]).strip()
        if theirs and "\ufffd" not in ours and theirs != ours:
            return f"token {token} is {theirs!r} there and {ours!r} here"
    return None
