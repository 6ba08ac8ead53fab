"""The coordinator, which takes requests, picks their workers, retries them, and tracks each worker's load."""

import math
from collections.abc import Mapping
from inspect import signature

from ...events.event import Message
from ...events.record import APPLIED, IGNORED, REJECTED
from ...fsm.cache.index import INDEX_BLOCKS, PrefixIndex
from ...fsm.serving.attempt import ATTEMPT, OutputBegan
from ...fsm.serving.coordinator import COORDINATOR, Founded, coordinator_id_for
from ...fsm.serving.dispatcher import Dispatcher
from ...fsm.serving.load_tracker import KV_WEIGHTS, WorkerLoad
from ...fsm.serving.policies import POLICIES, Policy, routes_by_cache
from ...fsm.serving.registration import member_of
from ...fsm.serving.request import REQUEST, RetryPolicy
from ...fsm.serving.router_protocol import Call, Complete, Delivered
from ...fsm.serving.stall_detector import StallDetector
from ...fsm.serving.unlogged_messages import (
    COORDINATOR_KEY,
    CacheNews,
    ListWorkers,
    Probe,
    Pulse,
    WorkerInfo,
    WorkerList,
)
from ...fsm.serving.worker_choice import LOCAL_PREFILL_TOKENS
from ...fsm.serving.worker_protocol import Role, Task
from ..handles import check_int, check_listens, check_seconds, host_of
from ..node import Node
from .cache_reports import CacheFollower
from .failover import FailoverRecovery
from .name_clashes import NameClashes
from .receipt import Answer, Receipt
from .request import Request
from .request_impl import RequestImpl
from .service import ServingService, check_role
from .submitter import RequestSubmitter


class Coordinator(RequestSubmitter):
    """Routes requests to workers, retries them, and tracks the load of each worker.

    It lives on `node` until that closes. Workers and remote routers register at the node's address. On a durable node
    it resumes from the log after a restart.

    Args:
        node: The node to live on. A node has at most one coordinator.
        policy: How to pick a worker: `"least-load"`, `"round-robin"`, `"kv-affinity"`, or a function that takes a
            list of `Candidate` and a `Demand`, and returns one of the candidates.
        kv_weights: By role, how much a token of KV that a worker holds counts towards its score, where a token that
            it has to compute counts 1. The defaults are 0.3 for prefill, 0.15 for union, and 0 for the others.
        seed: Decides the first order among workers that are equally good. Later, ties go to the worker that has
            gone longest without a request.
        retries: How often a request may be tried again.
        backoff: The seconds before the first retry. The pause doubles with each retry, up to 256 times this.
        max_queue: How many requests may wait while no worker can take them. One more fails at once with `queue_full`.
            A retry is never refused.
        queue_timeout: The seconds that a request may wait for a worker.
        attempt_timeout: The seconds that an attempt may take to its first token, and again to its last. A request
            that runs out of this time is not retried.
        stall_timeout: The seconds for which a worker may have work and make no progress before it is abnormal.
        index_blocks: How many cached blocks the coordinator remembers for routing by cache. A block counts once for
            each worker and tier that has it.
        local_prefill_tokens: A decode worker with `can_prefill` computes a prompt itself if it lacks at most this many
            of its tokens. With 0 it does so only when no prefill worker can.

    Raises:
        ValueError: The node already has a coordinator.
        RuntimeError: The node is closed, or is a standby.
    """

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
        index_blocks: int = INDEX_BLOCKS,
        local_prefill_tokens: int = LOCAL_PREFILL_TOKENS,
    ) -> None:
        super().__init__(host := check_listens(host_of(node)), REQUEST)
        choose, weights, seed = _policy_of(policy), _weights_of(kv_weights or {}), check_int(seed, "seed")
        max_queue, stall_s = check_int(max_queue, "max_queue"), check_seconds(stall_timeout, "stall_timeout")
        local_prefill_tokens = check_int(local_prefill_tokens, "local_prefill_tokens")
        index = PrefixIndex(check_int(index_blocks, "index_blocks"))
        retry_policy = RetryPolicy(
            check_int(retries, "retries"),
            0.0 if backoff == 0 else check_seconds(backoff, "backoff"),
            check_seconds(queue_timeout, "queue_timeout"),
            check_seconds(attempt_timeout, "attempt_timeout"),
        )
        service, engine = host.service(ServingService), host.engine
        self._messenger, leaders = service.messenger, service.leaders
        self._receipts = {
            APPLIED: Receipt(host, Answer("applied")),
            IGNORED: Receipt(host, Answer("repeat")),
            REJECTED: Receipt(host, Answer("unknown")),
        }
        with host.lock:
            host.check_open()
            if leaders.has_coordinator:
                raise ValueError(f"node {node.name} already has a coordinator")
            dispatcher = Dispatcher(
                engine, choose, retry_policy, index, service.payloads,
                kv_weights=weights, max_queue=max_queue, local_prefill_tokens=local_prefill_tokens, seed=seed,
            )  # fmt: skip
            self._submission, self._worker_index = dispatcher.submission, dispatcher.worker_index
            self._refuse_excess = dispatcher.refuse_excess
            self._load_tracker = service.load_tracker = dispatcher.load_tracker
            self._stalls = StallDetector(engine, self._load_tracker, stall_s, host.timeouts.heartbeat)
            service.prefix_index = index if routes_by_cache(choose) else None
            self._caches = None if service.prefix_index is None else CacheFollower(engine, self._messenger, index)
            self._failover = FailoverRecovery(host, service, dispatcher, self._probe)
            self._name_clashes = NameClashes(host, self._worker_index, self._probe)
            engine.watch(REQUEST, self._request_changed)
            leaders.has_coordinator = True
            service.listeners[COORDINATOR_KEY] = self._hear
            service.on_heartbeat[self] = self._heartbeat
            service.open_handles[self] = self._end_with_node
            if leaders.own:
                self._failover.begin()
            elif host.durable:
                leaders.own = coordinator_id_for(host.peer)
                host.submit(COORDINATOR, leaders.own, Founded())

    def workers(self, timeout: float | None = 10) -> list[WorkerInfo]:
        """Return the registered workers, in the order of their names.

        Args:
            timeout: Not used, since a coordinator never waits here. It lets the same code call `Router.workers`.
        """
        self._host.driver.note_poll()
        with self._host.lock:
            workers = map(self._worker_index.describe, self._load_tracker.loads.values())
            return sorted(workers, key=lambda worker: worker.name)

    async def workers_async(self, timeout: float | None = 10) -> list[WorkerInfo]:
        """The awaitable twin of `workers`."""
        await self._host.driver.sleep_async(0)
        return self.workers()

    def _open(self, task: Task) -> Request:
        host = self._host
        key = self._unique_key(task) if task.resumptions else task.id
        if key not in self._requests:
            now, event = host.now(), host.engine.decide(self._submission, key, task)
            request = self._requests[key] = Request(RequestImpl(self._backend, task, key), now)
            verdict = host.engine.submit(REQUEST, key, event, now).verdict
            host.finish_step(now)
            if verdict is APPLIED:
                return request
            del self._requests[key]
        raise ValueError(f"request {key!r} is under way or ended lately; use a new id")

    def _call(self, request: RequestImpl, attempt: str, call: Call) -> Receipt:
        record = self._host.submit_if_running(ATTEMPT, attempt, call)
        return self._receipts[REJECTED if record is None else record.verdict]

    def _deliver(self, request: RequestImpl, attempt: str, call: Delivered | Complete) -> Receipt:
        with self._host.lock:
            request.is_delivering = True
            receipt = self._call(request, attempt, call)
            if not request.has_ended and request.entity.data.attempt != attempt:
                self._host.submit_if_running(REQUEST, request.key, OutputBegan(attempt))
            return receipt

    def _end_with_node(self) -> None:
        self._fail_all(f"the coordinator {'was deposed' if self._host.deposed else 'closed'}")

    def _heartbeat(self) -> None:
        # While a durable node's log fails, its messages are held back, so a worker may never have got its work.
        if not (self._host.durable and self._host.log_writer.error):
            for peer, probe in self._stalls.beat():
                self._messenger.send_unlogged(peer, probe, member_of(probe.registration))
        self._refuse_excess(self._host.now())
        self._failover.heartbeat()
        self._name_clashes.heartbeat(self._stalls.beats)
        if self._caches is not None:
            self._caches.ask_again()

    def _probe(self, load: WorkerLoad) -> None:
        probe = Probe("worker", load.key, self._stalls.beats, self._worker_index.superseded.get(load, ""))
        self._messenger.send_unlogged(load.worker.data.peer, probe, member_of(load.key))

    def _hear(self, message: Message, now: float) -> None:
        if isinstance(message, ListWorkers):
            self._messenger.send_unlogged(
                message.sender, WorkerList(message.serial, tuple(self.workers())), message.router
            )
        elif isinstance(message, Pulse | CacheNews) and (load := self._load_tracker.loads.get(message.worker)):
            if self._caches is not None:
                self._caches.handle_report(message)
            if isinstance(message, Pulse):
                self._failover.handle_report(load)
                self._name_clashes.handle_report(load, message)
                self._stalls.handle_report(load, message, now)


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
