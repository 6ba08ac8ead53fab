"""The direct path's coordinator. It steps the real `attempt` machine for the ledger's sake, and ignores its effects."""

from collections.abc import Callable, Mapping

from greenlet import getcurrent
from msgspec import Struct

from ...events.event import Event, Failure
from ...events.tiers import Tier
from ...fsm.cache.index import INDEX_BLOCKS, PrefixIndex
from ...fsm.entity_store import EntityStore
from ...fsm.room.protocol import Deadlines
from ...fsm.serving.attempt import ATTEMPT, DISPATCHED, DONE, UNFINISHED, AttemptData, Begin
from ...fsm.serving.load_tracker import LoadTracker
from ...fsm.serving.policies import Policy
from ...fsm.serving.request import RetryPolicy
from ...fsm.serving.unlogged_messages import WorkerInfo
from ...fsm.serving.worker import NORMAL, WorkerData
from ...fsm.serving.worker_choice import WorkerChooser
from ...fsm.serving.worker_index import WorkerIndex
from ...fsm.serving.worker_protocol import Endpoint, Role, Task
from ...fsm.table import Entity
from ..scheduler import MIN_SLEEP_S
from .network import NeedsProtocolError, Network, Waiter

_DEADLINE_S = min(RetryPolicy().attempt_s, Deadlines().queued)
"""No deadline of an attempt or of its rooms can pass until the attempt has spent this long in one state."""


class Ending(Struct, gc=False):
    """A request that is ending or has ended, as its client sees it."""

    request: str
    attempts: int
    workers: tuple[Endpoint, ...]
    first_token_at: float | None = None
    at: float = 0.0
    failure: Failure | None = None


class _OpenAttempts(EntityStore[AttemptData]):
    """Keeps no tombstones, since no message is late or repeated here."""

    def _keep_final(self, entity: Entity[AttemptData], now: float) -> None:
        if self.machine.keep_open is not None and self.machine.keep_open(entity):
            self.open[entity.key] = entity
        else:
            del self.open[entity.key]


Assign = Callable[[Task, object], object]
"""Sends a task to a worker. It takes what the call for the role before has returned, or None for the first role."""


class DirectCoordinator:
    """Routes requests and follows their attempts. It must be made and called by the clients' loop."""

    def __init__(
        self, network: Network, policy: Policy, kv_weights: Mapping[Role, float], local_prefill_tokens: int, seed: int
    ) -> None:
        self.now = network.clock
        loop = getcurrent()
        assert loop.parent is not None
        self._suspend = loop.parent.switch
        self._scheduler, self._waiter = network.scheduler, Waiter(network.scheduler, loop.switch)
        self._attempts = _OpenAttempts(ATTEMPT)
        self._loads = LoadTracker(kv_weights)
        self._index = WorkerIndex(self._loads, seed)
        self._loads.on_worker.append(self._index.worker_changed)
        self._prefixes = PrefixIndex(INDEX_BLOCKS)
        self._chooser = WorkerChooser(policy, self._index, self._loads, self._prefixes, local_prefill_tokens)
        self._assigners: dict[str, Assign] = {}
        self._under_way: dict[str, Ending] = {}
        self._ended: list[Ending] = []
        self._awaits_ending = False

    # The clients' side

    def sleep(self, seconds: float) -> None:
        self._waiter.wait(max(seconds, MIN_SLEEP_S))
        self._suspend()

    def submit(self, task: Task) -> None:
        if (options := self._chooser.options(task)) is None:
            raise NeedsProtocolError(f"request {task.id} would wait in the coordinator's queue")
        try:
            reservations, endpoints = self._chooser.choose(task, options)
        except Exception as error:
            raise NeedsProtocolError(f"the routing policy raised {error!r}") from error
        self._under_way[task.id] = Ending(task.id, 1, endpoints)
        self.hear((task.id, Begin(task.id, task, reservations, _DEADLINE_S)))
        before = None
        for reservation in reservations:
            before = self._assigners[reservation.worker](task, before)

    def take_endings(self, timeout: float | None) -> list[Ending]:
        if timeout != 0 and not self._ended:
            self._awaits_ending = True
            self._waiter.wait(timeout and max(timeout, MIN_SLEEP_S))
            self._suspend()
            self._awaits_ending = False
        ended, self._ended = self._ended, []
        return ended

    def workers(self) -> list[WorkerInfo]:
        return list(map(self._index.describe, self._loads.loads.values()))

    # The workers' side

    def register(self, endpoint: Endpoint, assign: Assign) -> None:
        """Add a worker, whose key is its name."""
        self._assigners[endpoint.name] = assign
        worker = Entity(endpoint.name, NORMAL, WorkerData(endpoint.name, endpoint=endpoint))
        self._loads.worker_changed(worker, worker)

    def hear(self, report: tuple[str, Event]) -> None:
        """Apply an event to a request's attempt."""
        request, event = report
        now = self._scheduler.now
        _, before, after = self._attempts.step(request, event, now, 0)
        self._loads.attempt_changed(before, after)
        if before.state not in UNFINISHED or after.state == before.state:
            return
        if now >= before.since + _DEADLINE_S:
            raise NeedsProtocolError(f"request {request} would pass its deadline of {_DEADLINE_S:,g} s")
        ending = self._under_way[request]
        if before.state == DISPATCHED:
            ending.first_token_at = now
        if after.state == DONE:
            ending.at = now
            self._ended.append(self._under_way.pop(request))
            if self._awaits_ending:
                self._waiter.wake()

    def hear_cache(self, report: tuple[str, Tier, list[int], list[int]]) -> None:
        self._prefixes.update(*report)
