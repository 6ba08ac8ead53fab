"""Takes requests, picks their workers, retries them and keeps the ledger of load."""

# pyright: reportPrivateUsage=false

import math
from collections.abc import Mapping
from inspect import signature, unwrap

from ...events.event import Message
from ...events.record import APPLIED, IGNORED, REJECTED
from ...fsm.cache.index import PrefixIndex
from ...fsm.serving.attempt import ATTEMPT, OutputBegan
from ...fsm.serving.coordinator import COORDINATOR, Founded, coordinator_id_for
from ...fsm.serving.dispatcher import Dispatcher
from ...fsm.serving.load_tracker import KV_WEIGHTS, WorkerLoad
from ...fsm.serving.policies import BLIND_TO_CACHES, POLICIES, Policy
from ...fsm.serving.registration import member_of
from ...fsm.serving.request import REQUEST, RetryPolicy, Submitted
from ...fsm.serving.router_protocol import Call, Complete, Delivered
from ...fsm.serving.stall_detector import StallDetector
from ...fsm.serving.unlogged_messages import CacheNews, ListWorkers, Probe, Pulse, WorkerInfo, WorkerList
from ...fsm.serving.worker_protocol import Role, Task
from ..handles.validation import check_int, check_role, check_seconds
from ..node import Node, host_of
from .cache_reports import CacheFollower
from .failover import Succession
from .name_clashes import NameClashes
from .request import Receipt, Request
from .submitter import Intake


class Coordinator(Intake):
    """Lives on `node` until that closes. Workers and remote routers register at the node's address."""

    def __init__(
        self,
        node: Node,
        *,
        policy: str | Policy = "least-load",
        kv_weights: Mapping[Role, float] | None = None,
        seed: int = 0,
        retries: int = 5,
        backoff: float = 0.2,
        max_queue: int = 10_000,
        queue_timeout: float = 120,
        attempt_timeout: float = 3600,
        stall_timeout: float = 120,
        index_blocks: int = 1_000_000,
    ) -> None:
        super().__init__(host := host_of(node), REQUEST)
        choose, weights, seed = _policy_of(policy), _weights_of(kv_weights or {}), check_int(seed, "seed")
        max_queue, stall_s = check_int(max_queue, "max_queue"), check_seconds(stall_timeout, "stall_timeout")
        index = PrefixIndex(check_int(index_blocks, "index_blocks"))
        self._patience = RetryPolicy(
            check_int(retries, "retries"),
            0.0 if backoff == 0 else check_seconds(backoff, "backoff"),
            check_seconds(queue_timeout, "queue_timeout"),
            check_seconds(attempt_timeout, "attempt_timeout"),
        )
        self._switchboard = node._switchboard
        self._unknown = Receipt(host, "unknown")
        self._receipts = {APPLIED: Receipt(host, "applied"), IGNORED: Receipt(host, "repeat"), REJECTED: self._unknown}
        with host.lock:
            host.check_open()
            if host.load_tracker is not None:
                raise ValueError(f"node {node.name} already has a coordinator")
            engine = host.engine
            dispatcher = Dispatcher(
                engine, choose, self._patience, index, host.payloads, kv_weights=weights, max_queue=max_queue, seed=seed
            )
            self._lineup = dispatcher.worker_index
            self._ledger = host.load_tracker = dispatcher.load_tracker
            self._watchdog = StallDetector(engine, self._ledger, stall_s, host.timeouts.heartbeat)
            self._caches = (
                None if unwrap(choose) in BLIND_TO_CACHES else CacheFollower(engine, self._switchboard, index)
            )
            engine.watch(REQUEST, self._request_changed)
            host.each_beat[self] = self._beat
            host.on_close[self] = lambda: self._fail_all(
                f"the coordinator {'was deposed' if host.deposed else 'closed'}"
            )
            self._switchboard.serve_as_coordinator(self._hear)
            self._succession = Succession(host, dispatcher, self._probe)
            self._name_clashes = NameClashes(host, self._lineup, self._probe)
            if host.office:
                self._succession.begin()
            elif host.durable:
                host.office = coordinator_id_for(host.peer)
                host.submit(COORDINATOR, host.office, Founded())

    def workers(self, timeout: float | None = 10) -> list[WorkerInfo]:
        """The registered ones, by name. It never waits: `timeout` lets it stand in for a `Router`."""
        self._host.driver.note_poll()
        with self._host.lock:
            return sorted(map(self._lineup.describe, self._ledger.loads.values()), key=lambda worker: worker.name)

    async def workers_async(self, timeout: float | None = 10) -> list[WorkerInfo]:
        await self._host.driver.sleep_async(0)
        return self.workers()

    def _open(self, task: Task) -> Request:
        host, key = self._host, task.id
        if key not in self._requests:
            now = host.now()
            request = self._requests[key] = Request(self, key, key, now)
            verdict = host.engine.submit(REQUEST, key, Submitted(task, self._patience), now).verdict
            host.settle(now)
            if verdict == APPLIED:
                return request
            del self._requests[key]
        raise ValueError(f"request {key!r} is under way or ended lately; use a new id")

    def _call(self, request: Request, attempt: str, call: Call) -> Receipt:
        host = self._host
        with host.lock:
            if not host.is_running():
                return self._unknown
            now = host.now()
            verdict = host.engine.submit(ATTEMPT, attempt, call, now).verdict
            host.settle(now)
            return self._receipts[verdict]

    def _deliver(self, request: Request, attempt: str, call: Delivered | Complete) -> Receipt:
        host = self._host
        with host.lock:
            receipt = self._call(request, attempt, call)
            if request.ended_at is None and request._entity.data.attempt != attempt and host.is_running():
                host.submit(REQUEST, request._key, OutputBegan(attempt))
            return receipt

    def _beat(self) -> None:
        is_holding_back = self._host.durable and self._host.log_writer.error  # so a worker may never have got its work
        for peer, probe in () if is_holding_back else self._watchdog.beat():
            self._switchboard.hint(peer, member_of(probe.registration), probe)
        self._succession.beat()
        self._name_clashes.beat(self._watchdog.beats)
        if self._caches is not None:
            self._caches.ask_again()

    def _probe(self, account: WorkerLoad) -> None:
        probe = Probe("worker", account.key, self._watchdog.beats, self._lineup.superseded.get(account, ""))
        self._switchboard.hint(account.worker.data.peer, member_of(account.key), probe)

    def _hear(self, hint: Message, now: float) -> None:
        if isinstance(hint, ListWorkers):
            self._switchboard.hint(hint.sender, hint.router, WorkerList(hint.serial, tuple(self.workers())))
        elif isinstance(hint, Pulse | CacheNews) and (account := self._ledger.loads.get(hint.worker)):
            if self._caches is not None:
                self._caches.hear(hint)
            if isinstance(hint, Pulse):
                self._succession.hear(account)
                self._name_clashes.hear(account, hint)
                self._watchdog.hear(account, hint, now)


def _policy_of(policy: str | Policy) -> Policy:
    if callable(policy):
        try:
            signature(policy).bind([], None)
        except TypeError:
            raise TypeError(f"a policy takes workers and demand; if {policy!r} makes one, call it") from None
        return policy
    if policy not in POLICIES:
        raise ValueError(f"policy is {', '.join(POLICIES)} or a function, not {policy!r}")
    return POLICIES[policy]


def _weights_of(given: Mapping[Role, float]) -> dict[Role, float]:
    for role, weight in given.items():
        if not 0 <= weight < math.inf:
            raise ValueError(f"kv_weights[{role!r}] must be a number from 0 up, not {weight}")
    return {**KV_WEIGHTS, **{check_role(role): float(weight) for role, weight in given.items()}}
