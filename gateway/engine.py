"""One engine's HTTP server: the models that it has, whether it is well, and how far it has got with its queue."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from itertools import count
from typing import Any

import msgspec

from .dialects import Dialect, Sglang, Vllm
from .engine_client import Call, CallError, EngineClient
from .options import Address

PROBE_EVERY_S, PROBE_TIMEOUT_S = 1.0, 5.0
_SHORTEST_GAP_S, _PROBES_PER_LOOK_AT_MODELS = 0.05, 3
_LOOK_AT_QUEUE_S, _TIME_TO_ARRIVE_S, _WORTH_A_LOOK = 0.25, 0.1, 4


class Card(msgspec.Struct):
    """A model or an adapter, as an engine lists it."""

    id: str
    owned_by: str | None = None
    parent: str | None = None


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


class Engine:
    """An engine's server. `watch` keeps what is known of it up to date."""

    def __init__(self, client: EngineClient, address: Address) -> None:
        self.address, self.name = address, str(address)
        self.tag = sha256(self.name.encode()).hexdigest()[:8]
        """Stands for the engine in the id of a stored response."""
        self.cards: dict[str, dict[str, Any]] = {}
        """Each model's and adapter's entry in `/v1/models`, by name. They stay while the engine is down."""
        self.adapters: frozenset[str] = frozenset()
        self.model: str | None = None
        """The first name of its base model, once that is known."""
        self.registered_model: str | None = None
        """The name under which its workers have that model. vLLM gives them its path if the model is cached offline."""
        self.trouble: str | None = "it has not answered yet"
        self.is_unresponsive = False
        """Whether it has let a probe time out, or has refused connections for a while."""
        self._refuses_since: float | None = None
        self._probe_wanted = asyncio.Event()
        self.heard_at = 0.0
        """When it last sent a part of an answer."""
        self.open_requests = self.open_streams = 0
        self.tokenizes_from = 0.0
        """When it may next be asked to count tokens, after a failure to."""
        self.on_change: Callable[[], None] = lambda: None
        self.unbegun: dict[Callable[[], None], float] = {}
        """For each unstreamed request that may still be queued, what to call once it begins, and when it was sent."""
        self.dialect: Dialect = Vllm(self.fetch)
        """How to talk to it. This is only a guess until `is_known` is set."""
        self.is_known = asyncio.Event()
        self._client = client

    def call(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> Call:
        return self._client.call(self.address, path, body, headers)

    async def fetch(
        self, path: str, body: bytes | None = None, *, headers: Mapping[str, str] = {}, timeout: float = PROBE_TIMEOUT_S
    ) -> tuple[int, bytes]:
        """Return the status and the body of an answer. Raise `CallError` or `TimeoutError` if there is none."""
        async with asyncio.timeout(timeout), self.call(path, body, headers) as call:
            return call.status, await call.read()

    def probe_soon(self) -> None:
        self._probe_wanted.set()

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble != self.trouble:
            self.trouble, self.tokenizes_from = trouble, 0.0
            self.on_change()

    async def watch(self) -> None:
        """Probe the engine until this is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_queue())
            for probe in count():
                self._set_trouble(
                    await self._probe(self.trouble is not None or probe % _PROBES_PER_LOOK_AT_MODELS == 0)
                )
                await asyncio.sleep(_SHORTEST_GAP_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._probe_wanted.wait(), PROBE_EVERY_S)
                self._probe_wanted.clear()

    async def _probe(self, reads_models: bool) -> str | None:
        """Return what is wrong with the engine, if anything is."""
        try:
            trouble = await self._read_models() if reads_models else None
            status, _ = await self.fetch(path := self.dialect.health_path)
            self.is_unresponsive, self._refuses_since = False, None
            return trouble if status in (200, 404) else f"its {path} answers {status}"
        except CallError as error:
            # After SIGTERM, vLLM closes its port, and leaves its open requests hanging until their clients give up.
            self._refuses_since = self._refuses_since or time.monotonic()
            self.is_unresponsive = time.monotonic() - self._refuses_since >= PROBE_EVERY_S
            return f"it cannot be reached: {error}"
        except TimeoutError:
            # A server that is slow to answer probes, but still streams, is only busy.
            self.is_unresponsive = time.monotonic() - self.heard_at >= PROBE_TIMEOUT_S
            return f"it has not answered for {PROBE_TIMEOUT_S:g} s" if self.is_unresponsive else self.trouble

    async def _read_models(self) -> str | None:
        status, answer = await self.fetch("/v1/models")
        if status != 200:
            return f"its /v1/models answers {status}" + ": set --engine-api-key" * (status in (401, 403))
        try:
            entries = msgspec.json.decode(answer, type=_ModelList).data
            cards = msgspec.convert(entries, list[Card])
        except (msgspec.DecodeError, ValueError, RecursionError):
            cards = entries = []
        base = next((card for card in cards if card.parent is None), None)
        if base is None or not (model := base.id):
            return "its /v1/models lists no model"
        if self.trouble is not None or model != self.model:  # It may have restarted with other settings.
            self.dialect = await Sglang.read(self.fetch, model) if base.owned_by == "sglang" else Vllm(self.fetch)
            self.is_known.set()
        listed = {card.id: entry for card, entry in zip(cards, entries, strict=True)}
        has_changed = (model, listed.keys()) != (self.model, self.cards.keys())
        self.model, self.cards = model, listed
        self.adapters = frozenset(card.id for card in cards if card.parent is not None)
        if has_changed:
            self.on_change()
        return None

    async def _follow_queue(self) -> None:
        """Tell from the length of the engine's queue which unstreamed requests have begun. It serves them in order."""
        while True:
            await asyncio.sleep(_LOOK_AT_QUEUE_S)
            now = time.monotonic()
            if len(self.unbegun) < _WORTH_A_LOOK and now - next(iter(self.unbegun.values()), now) < PROBE_EVERY_S:
                continue
            waiting = (await self.dialect.gauges()).waiting
            arrived = [begin for begin, sent_at in self.unbegun.items() if sent_at < now - _TIME_TO_ARRIVE_S]
            for begin in arrived[: max(0, len(arrived) - (waiting or 0))]:
                del self.unbegun[begin]
                begin()
