"""Has engines convert between text and token ids, for a stream that is about to be resumed."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from .bodies import Body
from .engine_client import CallError
from .errors import cannot_resume
from .fleet import Fleet

T = TypeVar("T")


class _Text(msgspec.Struct):
    prompt: str | None = None
    """vLLM's name for the text."""
    text: str | None = None


class _Ids(msgspec.Struct):
    tokens: list[int]


class _IdLists(msgspec.Struct):
    tokens: list[list[int]]


class Tokenizer:
    """The tokenizer of a request's model. A call raises `HttpError` if no engine answers it within `max_wait` s."""

    def __init__(self, fleet: Fleet, model: str, body: Body, max_wait: float) -> None:
        self._fleet, self._model, self._body, self._max_wait = fleet, model, body, max_wait

    async def text_of(self, tokens: Sequence[int]) -> str:
        keeps_special = self._body.get("skip_special_tokens") is False
        question = {"tokens": list(tokens)} | ({"skip_special_tokens": False} if keeps_special else {})
        answer = await self._ask("/detokenize", question, _Text)
        return answer.prompt or answer.text or ""

    async def prompt_ids(self) -> list[int]:
        """Return the ids of a chat's prompt."""
        fields = {name: value for name, value in self._body.fields.items() if not name.startswith("stream")}
        return (await self._ask("/tokenize", fields, _Ids)).tokens

    async def ids_of(self, texts: list[str]) -> list[list[int]]:
        """Return the ids of each text. Only SGLang answers this."""
        lists = (await self._ask("/tokenize", {"prompt": texts, "add_special_tokens": False}, _IdLists)).tokens
        return lists if len(lists) == len(texts) else [[] for _ in texts]

    async def _ask(self, path: str, question: Mapping[str, Any], kind: type[T]) -> T:
        body = msgspec.json.encode({**question, "model": self._model})
        give_up_at = time.monotonic() + self._max_wait
        while time.monotonic() < give_up_at:
            for engine in self._fleet.target(self._model).engines_in_turn():
                with suppress(CallError, TimeoutError, msgspec.DecodeError, ValueError):
                    status, answer = await engine.fetch(path, body)
                    if status == 200:
                        return msgspec.json.decode(answer, type=kind)
                    if 400 <= status < 500:
                        give_up_at = 0
            await asyncio.sleep(0.1)
        raise cannot_resume("no engine could say where its text ends")
