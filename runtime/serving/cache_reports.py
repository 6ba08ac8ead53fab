"""Keeps a coordinator's prefix index in step with its workers' caches, over messages that may be lost."""

from collections.abc import Callable
from itertools import islice

from ...events.tiers import TIERS, Tier
from ...fsm.cache.index import PrefixIndex
from ...fsm.cache.tiers import MAX_REPORTED_BLOCKS
from ...fsm.engine import Engine
from ...fsm.serving.registration import member_of
from ...fsm.serving.unlogged_messages import CacheNews, CacheWanted, Pulse
from ...fsm.serving.worker import REGISTERED, WORKER, WorkerData
from ...fsm.table import NEW, Entity
from ..core import Messenger

_REPEAT_WHOLE_S = 5


class CacheReporter:
    """The worker's side. It sends nothing until a coordinator that routes by cache asks for reports."""

    def __init__(self, send: Callable[[CacheNews], None]) -> None:
        self.serial = 0
        self.wanted_by: str | None = None
        """The key of the registration under which reports were asked for, if they were."""
        self._send = send
        self._last_whole = 0, 0.0
        self._estimated_blocks = 0
        self._cached: dict[Tier, dict[int, None]] = {tier: {} for tier in TIERS}
        """The newest hashes of each tier, at least as many as one report can list."""

    def report(self, tier: Tier, stored: tuple[int, ...], evicted: tuple[int, ...]) -> None:
        cached = self._cached[tier]
        for block in evicted:
            cached.pop(block, None)
        cached.update(dict.fromkeys(stored))
        if len(cached) > 2 * MAX_REPORTED_BLOCKS:
            self._cached[tier] = dict.fromkeys(_newest(cached))
        if self.wanted_by is not None and (stored or evicted):
            self.serial += 1
            self._send(CacheNews(self.wanted_by, self.serial, stored, evicted, tier=tier))

    def estimate(self, blocks: int) -> None:
        self._estimated_blocks = blocks
        if self.wanted_by is not None:
            self._send_whole(self.wanted_by)

    def report_whole(self, wanted: CacheWanted, now: float) -> None:
        """Send all that is cached. That is large, so a request that crossed our last answer is ignored for a while."""
        serial, sent_at = self._last_whole
        if wanted.worker != self.wanted_by or wanted.known >= serial or now - sent_at >= _REPEAT_WHOLE_S:
            self.wanted_by = wanted.worker
            self._send_whole(wanted.worker)
            self._last_whole = self.serial, now

    def _send_whole(self, worker: str) -> None:
        for tier, cached in self._cached.items():
            if (is_first := tier == "device") or cached:
                self.serial += 1
                self._send(CacheNews(worker, self.serial, _newest(cached), (), is_first, tier, self._estimated_blocks))


def _newest(cached: dict[int, None]) -> tuple[int, ...]:
    return tuple(islice(cached, max(0, len(cached) - MAX_REPORTED_BLOCKS), None))


class CacheFollower:
    """The coordinator's side. If a gap in a worker's serial numbers shows a lost report, it asks for everything."""

    def __init__(self, engine: Engine, messenger: Messenger, index: PrefixIndex) -> None:
        self._messenger = messenger
        self._index = index
        self._serials: dict[str, int] = {}
        self._out_of_step: dict[str, str] = {}
        """The workers whose reports are incomplete, each with its peer."""
        engine.watch(WORKER, self._worker_changed)
        for worker in engine.store(WORKER).open.values():  # These are from before a restart.
            self._worker_changed(Entity(worker.key, NEW, WorkerData()), worker)

    def handle_report(self, message: CacheNews | Pulse) -> None:
        worker, known = message.worker, self._serials.get(message.worker)
        if known is None:
            return
        if isinstance(message, Pulse):
            if message.cache_serial > known:
                self._out_of_step[worker] = message.sender
        elif message.serial > known:
            if message.whole:
                self._index.forget(worker)
                self._out_of_step.pop(worker, None)
                if message.estimated_blocks:
                    self._index.estimate(worker, message.estimated_blocks)
            elif message.serial > known + 1:
                self._out_of_step[worker] = message.sender
            self._serials[worker] = message.serial
            self._index.update(worker, message.tier, message.stored, message.evicted)

    def ask_again(self) -> None:
        for worker, peer in self._out_of_step.items():
            self._messenger.send_unlogged(peer, CacheWanted(worker, self._serials[worker]), member_of(worker))

    def _worker_changed(self, before: Entity[WorkerData], after: Entity[WorkerData]) -> None:
        worker, data = after.key, after.data
        if after.state not in REGISTERED:
            self._index.forget(worker)
            self._serials.pop(worker, None)
            self._out_of_step.pop(worker, None)
        elif before.state == NEW and data.endpoint is not None and data.endpoint.block_tokens:
            self._serials[worker], self._out_of_step[worker] = 0, data.peer
            self._messenger.send_unlogged(data.peer, CacheWanted(worker, 0), member_of(worker))
