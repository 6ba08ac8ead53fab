"""Finds what a request costs: the length and the hashes of its prompt, and the likely length of its answer."""

import asyncio
import re
import time
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from ..connectors.common.prefixes import BLOCK_BYTES, TOKEN_BYTES, chained_hashes, packed, seed_of
from .bodies import Body
from .engine import Engine
from .engine_client import CallError
from .fleet import Target

MAX_PROMPT_TOKENS = 4_000_000
"""A longer prompt is booked and hashed as if it had this many tokens."""
IN_A_THREAD_BYTES = 2**18
"""Work on more data than this is done on another thread, so that it does not hold up the streams."""
FIRST_OUTPUT_TOKENS = 256

_TOKENIZED = {
    "/v1/completions": ("model", "prompt", "add_special_tokens"),
    "/v1/chat/completions": (
        *("model", "messages", "tools", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
        *("chat_template", "chat_template_kwargs", "media_io_kwargs", "mm_processor_kwargs"),
    ),
}
"""For each route whose prompts an engine's `/tokenize` can count, the fields that it needs."""
_PROMPT_FIELDS = (
    "tools",
    "system",
    "instructions",
    "messages",
    "input",
    "prompt",
    "query",
    "documents",
    "text_1",
    "text_2",
)
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_MEDIA = re.compile(rb"[A-Za-z0-9+/\\]{4096,}")
_MEDIA_BYTES = 4096
"""Base64 of any length counts as this much text, which is about what an image costs."""
_TOKENIZE_S, _TOKENIZE_BYTES_PER_S, _PAUSE_AFTER_FAILURE_S = 1, 500_000, 10
_MEAN_OF = 100


class Size(NamedTuple):
    prompt_tokens: int
    block_hashes: list[int]
    output_tokens: int


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Sizer:
    """Has engines count prompts, and remembers how long each model's answers have been."""

    def __init__(self) -> None:
        self._lengths: dict[str, tuple[float, int]] = {}
        """By model, the mean length of the latest answers, and how many that stands for."""

    async def size_of(self, path: str, body: Body, target: Target, *, generates: bool) -> Size:
        """Return a request's cost. If no engine can count its prompt, four bytes of text count as a token."""
        prompts, is_large = body.prompts() if path == "/v1/completions" else [], body.size > IN_A_THREAD_BYTES
        data = await self._tokens_of(path, body, target, prompts)
        if data is None:
            data = await asyncio.to_thread(_text_of, body) if is_large else _text_of(body)
        data = data[: MAX_PROMPT_TOKENS * TOKEN_BYTES]
        seed = seed_of([target.name] * target.is_adapter + ([salt] if (salt := body.get("cache_salt", str)) else []))
        hashes = await asyncio.to_thread(chained_hashes, data, seed) if is_large else chained_hashes(data, seed)
        answers = max(1, len(prompts)) * min(max(1, body.get("n", int) or 1), 2**20) * generates
        return Size(len(data) // TOKEN_BYTES, hashes, answers * self._likely_length(body, target.name))

    def note_answer(self, model: str, tokens: float) -> None:
        mean, answers = self._lengths.get(model, (FIRST_OUTPUT_TOKENS, 1))
        answers = min(answers + 1, _MEAN_OF)
        self._lengths[model] = mean + (tokens - mean) / answers, answers

    def _likely_length(self, body: Body, model: str) -> int:
        """Return the likely length of an answer. Clients often set a limit that is far above what they get."""
        limit: int | None = next((body.get(name, int) for name in _LIMIT_FIELDS if body.uses(name)), None)
        likely = max(round(self._lengths.get(model, (FIRST_OUTPUT_TOKENS, 1))[0]), body.get("min_tokens", int) or 0)
        length = likely if limit is None else limit if body.uses("ignore_eos") else min(limit, likely)
        return min(max(1, length), MAX_PROMPT_TOKENS)

    async def _tokens_of(self, path: str, body: Body, target: Target, prompts: list[Any]) -> bytes | None:
        """Return the packed tokens of the prompt, or of all prompts in turn, or None if they cannot be had."""
        if path not in _TOKENIZED:
            return None
        question: dict[str, Any] = {name: body.fields[name] for name in _TOKENIZED[path] if name in body.fields}
        try:
            if prompts and isinstance(prompts[0], list):
                return packed(list(chain.from_iterable(prompts)))
            if len(prompts) > 1:
                question["prompt"] = "".join(prompts)
        except (TypeError, OverflowError):  # The engine will say what is wrong with it.
            return None
        for engine in [each for each in target.engines_in_turn() if each.tokenizes_from <= time.monotonic()][:2]:
            if (tokens := await _ask(engine, msgspec.json.encode(question))) is not None:
                return tokens or None
        return None


async def _ask(engine: Engine, question: bytes) -> bytes | None:
    """Return a prompt's packed tokens, or nothing if the engine refuses the prompt, or None if the engine fails."""
    try:
        timeout = _TOKENIZE_S + len(question) / _TOKENIZE_BYTES_PER_S
        status, answer = await engine.fetch("/tokenize", question, timeout=timeout)
        if status in (400, 422):
            return b""
        return packed(msgspec.json.decode(answer, type=_Tokens).tokens)
    except (CallError, TimeoutError, msgspec.DecodeError, ValueError, OverflowError):
        engine.tokenizes_from = time.monotonic() + _PAUSE_AFTER_FAILURE_S
        return None


def _text_of(body: Body) -> bytes:
    """Return the JSON text of the prompt, in an order in which a later turn begins with an earlier one."""
    text = b"".join(bytes(body.fields[name]) for name in _PROMPT_FIELDS if name in body.fields)
    return _MEDIA.sub(lambda media: media[0][-_MEDIA_BYTES:], text) if len(text) > BLOCK_BYTES else text
