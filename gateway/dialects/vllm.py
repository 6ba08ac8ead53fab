"""vLLM's API, with our connector's `kv_transfer_params`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from ...connectors.common.kv_events import read_event_sources
from ...runtime import Attempt, Endpoint
from ..bodies import Body
from ..engine_client import CallError
from ..errors import EngineError, cannot_resume, error_for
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

_METRIC = re.compile(rb"^vllm:(\w+)(\{[^\n]*\})? (\S+)$", re.MULTILINE)
_PROGRESS = (b"generation_tokens_total", b"prompt_tokens_total", b"kv_cache_usage_perc")
_CACHE_SIZE = re.compile(rb'\b(block_size|num_gpu_blocks)="(\d{1,12})"')
_REFUSED_MIN_TOKENS = re.compile(rb"min_tokens.{0,80}max_tokens=(\d{1,12})")
_QUESTION_TIMEOUT_S = 60
_RECOMPUTED_BY_DECODE = ("prompt_logprobs", "use_beam_search", "prompt_embeds", "echo")
_NOT_FOR_PREFILL = (
    *("max_completion_tokens", "min_tokens", "n", "best_of", "stream", "stream_options", "return_token_ids"),
)


class _Connector(msgspec.Struct, frozen=True):
    """What our connector says of its engine, when it is asked to `describe` it."""

    kv_format: Annotated[str, msgspec.Meta(min_length=1, max_length=200)] | None = None
    replicas: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPLICAS)] = 1


class _Described(msgspec.Struct):
    kv_transfer_params: _Connector | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Prefilled(msgspec.Struct):
    """A prefill engine's answer."""

    kv_transfer_params: dict[str, Any] | None = None
    usage: _Usage | None = None


class _Handoff(Handoff):
    """Asks both engines at once if the prefill worker's address is known, and otherwise learns it from its answer."""

    def __init__(
        self, attempt: Attempt, worker: Endpoint, request: EngineRequest, sources: dict[Endpoint, str]
    ) -> None:
        self._worker, self._sources, self._source = worker, sources, sources.get(worker)
        room = attempt.sender_args("prefill") or {}
        fields = {name: value for name, value in request.fields.items() if name not in _NOT_FOR_PREFILL}
        fields |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True, "room": room}}
        receiving = {"do_remote_prefill": True, "room": room | {"source": self._source}}
        super().__init__(fields, None if self._source is None else {"kv_transfer_params": receiving})
        self.cached_tokens = 0  # A decode engine counts all loaded KV as cached.

    def read(self, answer: bytes) -> None:
        prefilled = msgspec.json.decode(answer, type=_Prefilled)
        details, params = prefilled.usage and prefilled.usage.prompt_tokens_details, prefilled.kv_transfer_params
        self.cached_tokens = (details and details.cached_tokens) or 0
        self.decode_fields = {"kv_transfer_params": params} if params else {}
        match params:
            case {"room": {"source": str(source)}}:
                self._sources[self._worker] = source
                if self._source not in (None, source):
                    raise EngineError(f"{self._worker.name} has restarted", "prefill")
            case _:
                pass


class Vllm(Dialect):
    """A vLLM engine."""

    health_path, splits_token_text = "/health", False

    def __init__(self, fetch: Fetch) -> None:
        super().__init__(fetch)
        self._sources: dict[Endpoint, str] = {}
        """For each of its prefill workers that has said so, the address at which a receiver finds its rooms."""

    async def describe(self, model: str, role: EngineRole) -> Description:
        connector, lacks_connector = _Connector(), False
        if role != "union":
            question = _one_token(model, kv_transfer_params={"describe": True})
            status, answer = await self._fetch(COMPLETION, question, timeout=_QUESTION_TIMEOUT_S)
            if status >= 500:
                raise CallError(f"it answered {status} to a request for one token")
            with suppress(msgspec.DecodeError):
                described = msgspec.json.decode(answer, type=_Described).kv_transfer_params
                connector, lacks_connector = described or connector, status == 200 and described is None
        cache_tokens = list(_cache_sizes(await self._metrics()))[:MAX_REPLICAS]
        cache_tokens += [DEFAULT_CACHE_TOKENS] * (connector.replicas - len(cache_tokens))
        sources = read_event_sources((await self._fetch("/kv_event_sources"))[1])
        in_order = tuple(sources[index] for index in sorted(sources))
        return Description(model, connector.kv_format, role == "decode", tuple(cache_tokens), in_order, lacks_connector)

    async def gauges(self) -> Gauges:
        waiting, progress = list[int](), list[float]()
        for name, _, value in await self._metrics():
            with suppress(ValueError, OverflowError):
                if name == b"num_requests_waiting":
                    waiting.append(int(float(value)))
                elif name in _PROGRESS:
                    progress.append(float(value))
        return Gauges(sum(waiting) if waiting else None, sum(progress) if progress else None)

    async def makes_a_token(self, model: str) -> bool:
        return (await self._fetch(COMPLETION, _one_token(model)))[0] < 500

    async def check(self, body: Body) -> None:
        pass

    def adapted(self, request: EngineRequest, body: Body, id: str, model: str) -> EngineRequest:
        return request  # vLLM takes the id from a header, and makes it unique by itself.

    def obstacle_to_handoff(self, path: str, body: Body) -> str | None:
        if path not in (CHAT, COMPLETION):
            return f"the route {path}"
        if path == COMPLETION and body.prompt_count > 1:
            return "several prompts"
        return next(filter(body.uses, _RECOMPUTED_BY_DECODE), None)

    def handoff(self, attempt: Attempt, prefill: Endpoint, request: EngineRequest) -> Handoff:
        return _Handoff(attempt, prefill, request, self._sources)

    def streams_token_ids(self, path: str) -> bool:
        return True

    def obstacle_to_resuming(self, path: str, body: Body) -> str | None:
        return None

    async def continued(self, request: EngineRequest, continuation: Continuation) -> EngineRequest:
        if (limit := await self._limit_of(request) or continuation.limit) is None:
            raise cannot_resume("it sets no max_tokens, and its engine does not say how long it may be")
        if (remaining := limit - continuation.delivered_tokens) < 1:
            raise cannot_resume("it is already as long as the next engine allows")
        return request._replace(path=COMPLETION, fields=continuation.fields | {"max_tokens": remaining})

    async def _limit_of(self, request: EngineRequest) -> int | None:
        """Return the most tokens that the engine would generate for a client's request, or None if it does not say.

        The model's generation config may set or lower that limit, and a stock engine has no route that reports it. But
        the engine names the limit when it refuses a `min_tokens` above it, which it does without computing anything.
        """
        fields = {name: value for name, value in request.fields.items() if not name.startswith("stream")}
        question = msgspec.json.encode(fields | {"min_tokens": 2**31 - 1})
        status, answer = await self._fetch(request.path, question, timeout=_QUESTION_TIMEOUT_S)
        if status > 400 and isinstance(error := error_for(status, answer, "the next engine", None), EngineError):
            raise error
        return int(named[1]) if status == 400 and (named := _REFUSED_MIN_TOKENS.search(answer)) else None

    async def _metrics(self) -> list[tuple[bytes, bytes, bytes]]:
        """Return the name, the labels and the value of each of the engine's metrics."""
        with suppress(CallError, TimeoutError):
            return _METRIC.findall((await self._fetch("/metrics"))[1])
        return []


def _cache_sizes(metrics: list[tuple[bytes, bytes, bytes]]) -> Iterator[int]:
    """Yield the tokens in the cache of each data-parallel replica."""
    for name, labels, _ in metrics:
        if name == b"cache_config_info" and len(sizes := dict(_CACHE_SIZE.findall(labels))) == 2:
            yield int(sizes[b"block_size"]) * int(sizes[b"num_gpu_blocks"])


def _one_token(model: str, **more: object) -> bytes:
    return msgspec.json.encode({"model": model, "prompt": [0], "max_tokens": 1, **more})
