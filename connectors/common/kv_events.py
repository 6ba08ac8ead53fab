"""Follows the KV events that an engine publishes over ZeroMQ, and reports them as its worker's cache."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import zmq

from ...runtime import Worker
from .addresses import tcp_address
from .prefixes import BLOCK_BYTES, TOKEN_BYTES, chained_hashes, packed, seed_of

MAX_BATCH_BYTES, MAX_BLOCKS = 64 * 2**20, 500_000
_POLL_MS = 500
_KINDS_THAT_KEEP_EVERY_TOKEN = (None, "full_attention", "mla_attention", "sink_full_attention")

_EngineHash = int | bytes

_logger = logging.getLogger("kvratchet")


class EventSource(msgspec.Struct, frozen=True):
    """Where one data-parallel engine publishes its events, as vLLM's `/kv_event_sources` gives it."""

    endpoint: str
    topic: str = ""

    def address_on(self, host: str) -> str | None:
        """Return the address to subscribe at, on the engine's own host, or None unless it is a TCP port."""
        port = self.endpoint.rpartition(":")[2]
        if not (self.endpoint.startswith("tcp://") and port.isdecimal()):
            return None
        return tcp_address(host, int(port))


def read_event_sources(answer: bytes) -> Mapping[int, EventSource]:
    """Return the sources in an answer of `/kv_event_sources` by data-parallel index. An error has none."""
    try:
        return msgspec.json.decode(answer, type=dict[int, EventSource])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}


class _Event(msgspec.Struct):
    type: str
    block_hashes: list[_EngineHash] = []
    parent_block_hash: _EngineHash | None = None
    token_ids: list[int] = []
    block_size: int = 0
    medium: str | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class _Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[_Event]


class _Block(NamedTuple):
    """One of the engine's blocks, in our terms."""

    hashes: list[int]
    """The hashes of our blocks that end within it."""
    last_hash: int
    rest: bytes
    """The packed tokens after the last of our blocks, which the engine's next block continues."""
    copies: int = 1
    """How many blocks with these contents the engine has. It announces and removes each."""


class CacheMirror:
    """Keeps a worker's reports equal to what an engine's events say of its device's cache.

    A block that was stored before the first event arrived is unknown, and so are its descendants. The coordinator's
    estimate covers those.
    """

    def __init__(self, worker: Worker, cache_tokens: int) -> None:
        self._worker, self._cache_tokens = worker, cache_tokens
        self._blocks: dict[_EngineHash, _Block] = {}
        self._holders = Counter[int]()
        """For each of our hashes, how many of the engine's blocks have it, as when two images have the same tokens."""
        self._group: int | None = None
        """The cache group that is followed. A hybrid model has several, which announce the same hashes."""
        self._next_serial: int | None = None

    def apply(self, serial: int, batch: bytes) -> None:
        """Apply a batch of events. If one was missed, or the engine has restarted, all that is known is dropped."""
        if self._next_serial not in (None, serial) or len(self._holders) > MAX_BLOCKS:
            self._clear()
        self._next_serial = serial + 1
        for event in msgspec.msgpack.decode(batch, type=_Batch).events:
            if event.type == "AllBlocksCleared":
                self._clear()
            elif event.medium not in (None, "GPU"):
                continue
            elif event.type == "BlockStored" and event.kv_cache_spec_kind in _KINDS_THAT_KEEP_EVERY_TOKEN:
                self._group = event.group_idx if not self._blocks else self._group
                if event.group_idx == self._group:
                    self._store(event)
            elif event.type == "BlockRemoved" and event.group_idx == self._group:
                self._remove(event)

    def _store(self, event: _Event) -> None:
        if event.parent_block_hash is None:
            salts = [key for key in (event.extra_keys or [None])[0] or () if isinstance(key, str)]
            parent = _Block([], seed_of(salts or [*filter(None, (event.lora_name, event.cache_salt))]), b"")
        else:
            parent = self._blocks.get(event.parent_block_hash)
        if parent is None or len(event.token_ids) != len(event.block_hashes) * event.block_size:
            return
        tokens, size, stored = packed(event.token_ids), event.block_size * TOKEN_BYTES, list[int]()
        for index, engine_hash in enumerate(event.block_hashes):
            if known := self._blocks.get(engine_hash):
                parent = self._blocks[engine_hash] = known._replace(copies=known.copies + 1)
                continue
            data = parent.rest + tokens[index * size : (index + 1) * size]
            hashes = chained_hashes(data, parent.last_hash)
            parent = _Block(hashes, hashes[-1] if hashes else parent.last_hash, data[len(hashes) * BLOCK_BYTES :])
            self._blocks[engine_hash] = parent
            stored += hashes
        self._holders.update(stored)
        self._worker.report_cache(stored=stored)

    def _remove(self, event: _Event) -> None:
        evicted: list[int] = []
        for engine_hash in event.block_hashes:
            block = self._blocks.pop(engine_hash, None)
            if block and block.copies > 1:
                self._blocks[engine_hash] = block._replace(copies=block.copies - 1)
            elif block:
                self._holders.subtract(block.hashes)
                evicted += [each for each in block.hashes if not self._holders[each]]
        for each in evicted:
            del self._holders[each]
        self._worker.report_cache(evicted=evicted)

    def _clear(self) -> None:
        self._worker.report_cache(evicted=list(self._holders))
        self._worker.estimate_cache(self._cache_tokens)
        self._blocks.clear()
        self._holders.clear()


def follow_kv_events(worker: Worker, source: EventSource, host: str, cache_tokens: int) -> None:
    """Report an engine's events as the worker's cache, on a thread that ends when the worker stops."""
    if address := source.address_on(host):
        arguments = [worker, address, source.topic, CacheMirror(worker, cache_tokens)]
        threading.Thread(target=_follow, args=arguments, name="kvratchet-kv-events", daemon=True).start()


def _follow(worker: Worker, address: str, topic: str, mirror: CacheMirror) -> None:
    has_warned = False
    # A closed node raises `RuntimeError`.
    with suppress(RuntimeError), zmq.Context[zmq.Socket[bytes]]() as context, context.socket(zmq.SUB) as socket:
        socket.linger, socket.maxmsgsize, socket.ipv6 = 0, MAX_BATCH_BYTES, "[" in address
        socket.subscribe(topic)
        socket.connect(address)
        while not worker.stopped:
            try:
                if socket.poll(_POLL_MS):
                    _, serial, batch = socket.recv_multipart()
                    mirror.apply(int.from_bytes(serial), batch)
            except (msgspec.DecodeError, ValueError, OverflowError) as error:
                if not has_warned:
                    _logger.warning("KV events from %s cannot be read, so its cache is estimated: %s", address, error)
                has_warned = True
