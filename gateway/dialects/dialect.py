"""The interface of a dialect: how one engine is asked for its state, for an answer, and to hand a prompt over."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from typing import Any, NamedTuple, Protocol

from ...connectors.common.kv_events import EventSource
from ...runtime import Attempt, Endpoint
from ..bodies import Body
from ..options import EngineRole

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
DEFAULT_CACHE_TOKENS = 500_000
"""The size that an engine's cache is taken to have if it does not say."""
MAX_REPLICAS = 1024


class Fetch(Protocol):
    """`Engine.fetch`."""

    def __call__(
        self, path: str, body: bytes | None = ..., *, timeout: float = ...
    ) -> Awaitable[tuple[int, bytes]]: ...


class EngineRequest(NamedTuple):
    """What is sent to an engine."""

    path: str
    fields: Mapping[str, Any]
    headers: Mapping[str, str]
    answer_id: str | None = None
    """The `id` that the client's answer must have in place of the engine's."""


class Continuation(NamedTuple):
    """The request that continues an answer."""

    fields: dict[str, Any]
    """Those of a completion whose prompt is token ids, except for `max_tokens`."""
    held_text: str
    """The text of its prompt that the client has yet to get."""
    delivered_tokens: int
    """How many tokens of the answer its prompt has."""
    limit: int | None
    """The client's limit on the tokens of the whole answer, if it has one."""


class Gauges(NamedTuple):
    """What an engine says of its work, as far as it does."""

    waiting: int | None = None
    progress: float | None = None
    """A number that changes whenever the engine computes."""


class Description(NamedTuple):
    """All that goes into an engine's workers. They are replaced when it changes."""

    model: str
    kv_format: str | None
    can_prefill: bool
    cache_tokens: tuple[int, ...]
    """One entry for each data-parallel replica."""
    event_sources: tuple[EventSource, ...]
    lacks_connector: bool = False
    """Whether it is a prefill or decode engine that has answered as one without our connector does."""


class Handoff:
    """What the two engines of one attempt are told, so that the prompt's KV moves from one to the other."""

    fails_with_decode = False
    """Whether the prefill engine answers 500 when the decode engine fails."""
    cached_tokens: int | None = None
    """How much of the prompt the prefill engine had cached, or None if the decode engine's answer says that."""

    def __init__(self, prefill_fields: Mapping[str, Any], decode_fields: Mapping[str, Any] | None) -> None:
        self.prefill_fields = prefill_fields
        """The prefill engine's whole request."""
        self.decode_fields = decode_fields
        """What to add to the decode engine's request, or None if that is known only after `read`."""

    def read(self, answer: bytes) -> None:
        """Take what is needed from the prefill engine's answer."""


class Dialect(ABC):
    """One engine's API. The calls that ask the engine raise `CallError` or `TimeoutError` if it does not answer."""

    health_path: str
    splits_token_text: bool
    """Whether a stream may give the start of a token's text before the rest, if that token ends inside a character."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch

    @abstractmethod
    async def describe(self, model: str, role: EngineRole) -> Description:
        """Return what is needed to register the engine. Raise `ValueError` if it cannot have that role."""

    @abstractmethod
    async def gauges(self) -> Gauges:
        """Return the engine's gauges. This does not raise."""

    @abstractmethod
    async def makes_a_token(self, model: str) -> bool:
        """Have the engine compute a token, and return whether it did."""

    @abstractmethod
    async def check(self, body: Body) -> None:
        """Raise `HttpError` for a request that the engine would not refuse, and could not survive."""

    @abstractmethod
    def adapted(self, request: EngineRequest, body: Body, id: str, model: str) -> EngineRequest:
        """Return the request of one attempt, with its id and its model or adapter named as the engine wants them."""

    @abstractmethod
    def obstacle_to_handoff(self, path: str, body: Body) -> str | None:
        """Return what keeps a request from being split into prefill and decode, or None if nothing does."""

    @abstractmethod
    def handoff(self, attempt: Attempt, prefill: Endpoint, request: EngineRequest) -> Handoff:
        """Return the handoff from this engine, as that prefill worker, given the decode engine's request."""

    @abstractmethod
    def streams_token_ids(self, path: str) -> bool:
        """Return whether the route's streams have token ids if `return_token_ids` is set."""

    @abstractmethod
    def obstacle_to_resuming(self, path: str, body: Body) -> str | None:
        """Return why this kind of engine would continue the request's answer differently, or None if it would not."""

    @abstractmethod
    async def continued(self, request: EngineRequest, continuation: Continuation) -> EngineRequest:
        """Return the request that asks for a continuation, given the client's. Raise `HttpError` if none can."""
