"""SGLang's API. Both of an attempt's servers get the whole request, with one `bootstrap_room`."""

import secrets
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from ...connectors.common.kv_events import EventSource
from ...runtime import Attempt, Endpoint
from ..bodies import Body
from ..engine_client import CallError
from ..errors import HttpError
from ..options import EngineRole
from .dialect import (
    CHAT,
    COMPLETION,
    DEFAULT_CACHE_TOKENS,
    MAX_REPLICAS,
    Continuation,
    Description,
    Dialect,
    EngineRequest,
    Fetch,
    Gauges,
    Handoff,
)

_Replicas = Annotated[int, Meta(ge=1, le=MAX_REPLICAS)]

_GENERATING = (CHAT, COMPLETION, "/v1/messages", "/v1/responses")
_KNOWN_ONLY_TO_ONE_SERVER = ("return_hidden_states", "return_routed_experts", "previous_response_id", "background")
_MAY_HAVE_TOKEN_IDS = ("prompt", "input_ids", "input", "query", "items", "label_token_ids")
_LARGEST_ID = 2**31 - 1
_LIMITS = ("max_tokens", "max_completion_tokens")


class _Backend(Struct):
    """What our transfer backend says of its server."""

    kv_format: Annotated[str, Meta(min_length=1, max_length=200)]
    bootstrap_host: str
    chat_repetition_penalty: float | None = None
    """The default that chats get from the model's generation config."""


class _Scheduler(Struct):
    kvratchet: _Backend | None = None


class _Events(Struct):
    endpoint_port_base: int
    topic: str = ""


class _ServerInfo(Struct):
    """The answer of `/server_info`."""

    disaggregation_mode: str = "null"
    disaggregation_transfer_backend: str = ""
    disaggregation_bootstrap_port: int | None = None
    dp_size: _Replicas = 1
    attn_dp_size: _Replicas = 1
    max_total_num_tokens: Annotated[int, Meta(ge=0)] = DEFAULT_CACHE_TOKENS
    disable_radix_cache: bool = False
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    sampling_defaults: str = "model"
    kv_events: _Events | None = None
    internal_states: list[_Scheduler] = []


class _Load(Struct):
    num_waiting_reqs: int
    num_used_tokens: int
    total_prefill_steps: int = 0
    decode_moments: list[float] | None = None


class _Loads(Struct):
    loads: Annotated[list[_Load], Meta(min_length=1)]


class _Handoff(Handoff):
    fails_with_decode = True


class Sglang(Dialect):
    """An SGLang server."""

    # `/health` would have an idle server compute a token for each probe, and wait for a busy one.
    health_path, splits_token_text = "/ready", True

    def __init__(self, fetch: Fetch, model: str, info: _ServerInfo) -> None:
        super().__init__(fetch)
        self._model, self._info = model, info
        self._backend = next((state.kvratchet for state in info.internal_states), None)
        self._highest_token = _LARGEST_ID if info.skip_tokenizer_init else 0
        """The highest token id that is known to be in the vocabulary. Without a tokenizer, any id may be."""

    @classmethod
    async def read(cls, fetch: Fetch, model: str) -> Self:
        """Ask a server with this base model for its settings."""
        status, answer = await fetch("/server_info")
        if status != 200:
            raise CallError(f"its /server_info answers {status}")
        try:
            return cls(fetch, model, msgspec.json.decode(answer, type=_ServerInfo))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise CallError(f"its /server_info cannot be read: {error}") from None

    async def describe(self, model: str, role: EngineRole) -> Description:
        info, replicas = self._info, range(max(self._info.dp_size, self._info.attn_dp_size))
        if (own_role := info.disaggregation_mode.replace("null", "union")) != role:
            raise ValueError(f"it is a {own_role:.20} server, and was given with --{role}")
        kv_format = self._backend.kv_format if self._backend else f"sglang-{info.disaggregation_transfer_backend:.100}"
        cache_tokens = tuple(info.max_total_num_tokens * (not info.disable_radix_cache) for _ in replicas)
        events = info.kv_events
        sources = [EventSource(f"tcp://*:{events.endpoint_port_base + r}", events.topic) for r in replicas if events]
        return Description(model, None if role == "union" else kv_format, False, cache_tokens, tuple(sources))

    async def gauges(self) -> Gauges:
        with suppress(CallError, TimeoutError, msgspec.DecodeError, ValueError, RecursionError):
            loads = msgspec.json.decode((await self._fetch("/v1/loads"))[1], type=_Loads).loads
            progress = (
                load.num_used_tokens + load.total_prefill_steps + sum(load.decode_moments or ()) for load in loads
            )
            return Gauges(sum(load.num_waiting_reqs for load in loads), sum(progress))
        return Gauges()

    async def makes_a_token(self, model: str) -> bool:
        return (await self._fetch("/health_generate"))[0] == 200

    async def check(self, body: Body) -> None:
        # A token id outside the vocabulary ends SGLang's scheduler. Only its `/detokenize` checks for one.
        ids = [0, *(id for name in _MAY_HAVE_TOKEN_IDS for id in _token_ids(body, name))]
        lowest, highest = min(ids), max(ids)
        if self._highest_token < highest <= _LARGEST_ID:
            status, _ = await self._fetch("/detokenize", msgspec.json.encode({"tokens": [highest]}))
            if status == 200:
                self._highest_token = max(self._highest_token, highest)
            elif status != 400:
                raise CallError(f"its /detokenize answers {status}")
        if lowest < 0 or highest > self._highest_token:
            raise HttpError(400, "the request has a token id that is not in the model's vocabulary")

    def adapted(self, request: EngineRequest, body: Body, id: str, model: str) -> EngineRequest:
        # SGLang refuses an id that is in use, and aborts every request whose id starts with that of one that has ended.
        rid = f"{id}_{secrets.token_hex(8)}"
        # It serves any other name, even an adapter's, from the base model.
        more: dict[str, Any] = {
            "rid": rid,
            "model": model if model == self._model else f"{self._model}:{model}",
        }
        info = self._info
        if info.enable_priority_scheduling and not info.schedule_low_priority_values_first:
            more["priority"] = -(body.get("priority", int) or 0)
        answer_id = id if request.path in (CHAT, COMPLETION) else None
        return request._replace(fields={**request.fields, **more}, answer_id=answer_id)

    def obstacle_to_handoff(self, path: str, body: Body) -> str | None:
        if path not in _GENERATING:
            return f"the route {path}"
        if body.uses("echo") and body.uses("logprobs"):
            return "both echo and logprobs"
        if self._backend is None and self._info.disaggregation_mode != "null" and (body.get("n", int) or 1) > 1:
            return "n above 1"
        return next(filter(body.uses, _KNOWN_ONLY_TO_ONE_SERVER), None)

    def handoff(self, attempt: Attempt, prefill: Endpoint, request: EngineRequest) -> Handoff:
        room = {
            "bootstrap_host": self._backend.bootstrap_host if self._backend else prefill.host,
            "bootstrap_port": self._info.disaggregation_bootstrap_port,
            "bootstrap_room": 1 + secrets.randbits(62),  # The prompts of a batch take the numbers that follow.
            "disagg_prefill_dp_rank": prefill.replica,
        }
        # Prefill samples the answer's first token, so it needs every other field.
        fields = {name: value for name, value in request.fields.items() if name not in ("stream", "stream_options")}
        return _Handoff(fields | room | {"routed_dp_rank": prefill.replica}, room)

    def streams_token_ids(self, path: str) -> bool:
        return path == COMPLETION

    def obstacle_to_resuming(self, path: str, body: Body) -> str | None:
        # SGLang penalizes only the tokens that follow the prompt, so a continuation would forget the answer so far.
        if (penalty := body.get("repetition_penalty")) not in (None, 1):
            return "it sets repetition_penalty"
        if penalty is None and path == CHAT and self._info.sampling_defaults == "model":
            if self._backend is None:
                return "its server does not say whether the model sets a repetition_penalty"
            if self._backend.chat_repetition_penalty != 1:
                return "its model sets a repetition_penalty"
        if path == CHAT and not (self._info.chat_template or ".jinja").endswith(".jinja"):
            return "its server's --chat-template has stop strings of its own"
        return None

    async def continued(self, request: EngineRequest, continuation: Continuation) -> EngineRequest:
        given, limit = continuation.fields, continuation.limit
        remaining = {} if limit is None else {"max_tokens": limit - continuation.delivered_tokens}
        if request.path == COMPLETION:
            return request._replace(fields=given | remaining)
        # A chat stays one, since only chats take their defaults for sampling from the model.
        fields = {name: value for name, value in request.fields.items() if name not in _LIMITS}
        fields |= {"input_ids": given["prompt"], "min_tokens": given["min_tokens"]}
        return request._replace(fields=fields | remaining)


def _token_ids(body: Body, name: str) -> list[int]:
    """Return the token ids in a field, as SGLang would read them. A list of texts has none, unless it must be ids."""
    if not bytes(body.fields.get(name, b"")).startswith(b"["):
        return []
    with suppress(HttpError):
        ids = body.get(name, list[int | list[int]])
        if name.endswith("ids") or not all(isinstance(each, str) for each in body.get(name)):
            return list(chain.from_iterable([each] if isinstance(each, int) else each for each in ids))
    return []
