"""Remembers what a client has got of a stream, and writes the request that continues it exactly.

A continuation is a completion whose prompt is the token ids of the first prompt and of the answer so far. An engine
sends some text later than its tokens: a character that takes several tokens, and text that may begin a stop string. So
the text that the client has is compared with the tokens, wherever the stream itself does not show that they agree.

SGLang's chats give only a count of tokens with each piece of text. Their ids are found by tokenizing that text, and are
used only if there are as many.
"""

from array import array
from itertools import chain
from typing import Any

import msgspec
from msgspec import Raw

from .bodies import Body
from .dialects import CHAT, COMPLETION, Continuation, Dialect
from .errors import HttpError
from .tokenizer import Tokenizer

_CARRIED_OVER = (
    *("model", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", "allowed_token_ids"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "skip_special_tokens", "return_token_ids"),
    *("stream", "stream_options", "stream_interval", "cache_salt", "priority", "session_id", "user", "no_stop_trim"),
)
"""The fields that mean the same for a continuation, because their effect does not depend on where the prompt ends."""
_WITHOUT_FURTHER_EFFECT = (
    *("prompt", "messages", "add_special_tokens", "add_generation_prompt", "continue_final_message", "documents"),
    *("chat_template", "chat_template_kwargs", "truncate_prompt_tokens", "truncation_side", "reasoning_effort"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "request_id", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "safety_identifier", "parallel_tool_calls", "tool_choice", "include_reasoning"),
    *("rid", "separate_reasoning", "stream_reasoning"),
)
_PLAIN = frozenset(_CARRIED_OVER + _WITHOUT_FURTHER_EFFECT)
_COMPLETION_TOKENS = 16
"""The `max_tokens` of a completion that sets none."""
_CONTEXT_TOKENS, _MAX_TOKENS_DROPPED, _MAX_STOP_CHARACTERS, _CHARACTER_BYTES = 8, 16, 4096, 4


class _Part(msgspec.Struct):
    type: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part | str] | None = None


class Transcript:
    """The tokens of one streamed answer, over all its attempts."""

    def __init__(self, body: Body, *, is_chat: bool) -> None:
        self.prompt: bytes | None = None
        """The prompt's token ids as JSON, once the engine has sent them."""
        self.tokens = array("I")
        self.is_exact = True
        """False once the stream has had something that token ids cannot carry over, such as a tool call."""
        self.has_ended = False
        self._body, self._is_chat = body, is_chat
        self._may_hold_text = body.uses("stop")
        """Whether an event with one token and some text may lack a part of that token's text."""
        self._obstacle_in_dialect: str | None = None
        self._counted: list[tuple[str, int]] = []
        """The pieces of text that follow `tokens` and came without ids, each with its number of tokens."""
        self._counted_prompt = 0
        self._settled = 0
        """The number of leading tokens whose text the client is known to have in full."""
        self._unsettled_text: list[str] = []
        """The text that the client has after those."""

    @property
    def has_every_id(self) -> bool:
        return self.is_exact and self.prompt is not None and not self._counted

    def expect(self, dialect: Dialect) -> None:
        """Note that the next events come from an engine with this dialect."""
        self._may_hold_text |= dialect.splits_token_text
        obstacle = dialect.obstacle_to_resuming(CHAT if self._is_chat else COMPLETION, self._body)
        self._obstacle_in_dialect = self._obstacle_in_dialect or obstacle

    def add_counted(self, count: int, text: str, prompt_tokens: int) -> None:
        self._counted.append((text, count))
        self._counted_prompt = prompt_tokens

    def add(self, tokens: list[int], text: str) -> None:
        self.tokens.extend(tokens)
        if not text:
            return
        # An engine sends a token's text only when it ends at a character. Of several tokens, the last may not have.
        if len(tokens) == 1 and not self._may_hold_text:
            self._settled = len(self.tokens)
            self._unsettled_text.clear()
        else:
            self._unsettled_text.append(text)

    def prompt_tokens(self) -> int:
        return self.prompt.count(b",") + 1 if self.prompt else self._counted_prompt

    def _limit(self) -> int | None:
        """Return the request's own limit on the answer's tokens, or None if it leaves that to the engine."""
        if self._is_chat:
            return self._body.get("max_completion_tokens", int) or self._body.get("max_tokens", int)
        return self._body.get("max_tokens", int) or _COMPLETION_TOKENS

    def obstacle(self) -> str | None:
        """Return why the answer cannot be continued exactly, or None if it can."""
        try:
            return self._find_obstacle()
        except HttpError as error:  # The engine has accepted a form that is not known here.
            return str(error)

    def _find_obstacle(self) -> str | None:
        body = self._body
        if not (self.is_exact and (self.prompt or self._counted)):
            return "its engine gave no token ids, or gave reasoning or tool calls"
        for name in body.fields:
            if name not in _PLAIN and not self._is_off(name):
                return f"it sets {name:.50}"
        if self._obstacle_in_dialect:
            return self._obstacle_in_dialect
        if self.has_ended:
            return "it had ended"
        if not self._is_chat and body.prompt_count > 1:
            return "it has several prompts"
        if sum(map(len, self._stops())) > _MAX_STOP_CHARACTERS:
            return f"its stop strings have over {_MAX_STOP_CHARACTERS:,} characters"
        messages: list[_Message] = body.get("messages", list[_Message]) or []
        for message in messages:
            parts = message.content if isinstance(message.content, list) else ()
            if any(not isinstance(part, str) and part.type != "text" for part in parts):
                return "its prompt has more than text"
        return None

    async def continuation(self, tokenizer: Tokenizer) -> Continuation | None:
        """Return the request that continues the answer, or None if no token ends where the client's text does.

        Tokens whose text the client lacks may be dropped, and are then generated again.
        """
        if self._counted and not await self._find_ids(tokenizer):
            return None
        assert self.prompt is not None
        prompt, body = msgspec.json.decode(self.prompt, type=list[int]), self._body
        if (seam := await self._find_seam(prompt, tokenizer)) is None:
            return None
        kept, held_text = seam
        del self.tokens[kept:]
        self._settled = kept
        self._unsettled_text.clear()
        fields: dict[str, Any] = {name: body.fields[name] for name in _CARRIED_OVER if name in body.fields}
        fields |= {
            "prompt": Raw(msgspec.json.encode([*prompt, *self.tokens])),
            "min_tokens": max(0, (body.get("min_tokens", int) or 0) - kept),
        }
        return Continuation(fields, held_text, kept, self._limit())

    async def _find_ids(self, tokenizer: Tokenizer) -> bool:
        """Find the ids of the prompt and of the text that came without them. Return whether their counts are right."""
        if self.prompt is None:
            if len(prompt := await tokenizer.prompt_ids()) != self._counted_prompt:
                return False
            self.prompt = msgspec.json.encode(prompt)
        texts, counts = [text for text, _ in self._counted], [count for _, count in self._counted]
        whole, before_last = "".join(texts), "".join(texts[:-1])
        # Some tokenizers put a space before each text, so the pieces have other ids alone than they have together.
        joined = [whole, whole.removeprefix(" "), before_last]
        *pieces, together, without_space, earlier = await tokenizer.ids_of([*texts, *joined])
        ids = next((each for each in (together, without_space) if len(each) == sum(counts)), None)
        if [len(piece) for piece in pieces] == counts:  # This also finds tokens that the tokenizer would have merged.
            ids = list(chain(*pieces))
        # The last event may have counted the first tokens of a character. Those are generated again.
        if ids is None and len(earlier) == sum(counts[:-1]) and 0 < counts[-1] - len(pieces[-1]) < _CHARACTER_BYTES:
            ids = earlier + pieces[-1]
        if ids is None:
            return False
        self.tokens.extend(ids)
        self._unsettled_text.append(whole)
        self._counted.clear()
        return True

    async def _find_seam(self, prompt: list[int], tokenizer: Tokenizer) -> tuple[int, str] | None:
        """Return how many tokens to keep, and their text that the client lacks."""
        count, sent = len(self.tokens), "".join(self._unsettled_text)
        fewest = count if self._body.uses("return_token_ids") else max(self._settled, count - _MAX_TOKENS_DROPPED)
        if not sent and (self._settled == count or not self._body.uses("return_token_ids")):
            return self._settled, ""
        context = [*prompt[-_CONTEXT_TOKENS:], *self.tokens[: self._settled]][-_CONTEXT_TOKENS:]
        before = await tokenizer.text_of(context)
        # The next engine must find neither half a character nor the start of a stop string at the end of its prompt.
        bad_ends = ("\N{REPLACEMENT CHARACTER}", *(stop[:end] for stop in self._stops() for end in range(1, len(stop))))
        for kept in range(count, fewest - 1, -1):
            whole = await tokenizer.text_of([*context, *self.tokens[self._settled : kept]])
            held_text = whole[len(before) + len(sent) :]
            # vLLM's `/detokenize` spells out special tokens, which a stream leaves out. They have brackets.
            may_be_special = "<" in held_text or "[" in held_text
            if whole.startswith(before + sent) and not (may_be_special or (sent + held_text).endswith(bad_ends)):
                return kept, held_text
        return None

    def _stops(self) -> list[str]:
        stops: str | list[str] = self._body.get("stop", str | list[str]) or []
        return [stops] if isinstance(stops, str) else stops

    def _is_off(self, name: str) -> bool:
        """Return whether a field that could make a continuation differ has a value with which it does not."""
        body = self._body
        match name:
            case "seed":
                return body.get(name) is None or body.get("temperature") == 0
            case "logprobs" | "prompt_logprobs":
                return body.get(name) is None or body.get(name) is False
            case "n" | "best_of":
                return body.get(name) in (None, 1)
            case "tools":
                return not body.uses(name) or body.get("tool_choice") == "none"
            case "response_format":
                return body.get(name) in (None, {"type": "text"})
            case "spaces_between_special_tokens":
                return body.get(name) is not False
            case _:
                return not body.uses(name)
