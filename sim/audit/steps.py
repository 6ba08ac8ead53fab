"""The invariants that hold after every step of a node."""

from collections import defaultdict
from functools import partial
from typing import Any

from ...events.event import Failure
from ...events.peers import name_of
from ...fsm import NEW, Entity, Machine
from ...fsm.serving.attempt import ATTEMPT, UNFINISHED, AttemptData
from ...fsm.serving.request import REQUEST
from ...fsm.serving.reservation import Reservation
from ...fsm.serving.router import LIVE, ROUTER
from ...fsm.serving.worker import NORMAL, WORKER
from ...runtime.core import Host
from ...runtime.serving.service import ServingService
from ..environment import Environment
from .assertions import report_failed_assertion
from .monotonicity import broken_rule

_HANG_S = {"deadline": 3600, "stalled": 120}
"""By failure code, the default time after which an attempt fails. A test that sets a shorter time expects it."""
_QUIET_S = 600
"""A fault that ended longer ago than this cannot explain a wait."""
_SLACK_S = 1
"""A difference in time that is too small to matter to a wait."""


class StepChecker:
    """Watches one node's entities for monotonicity, for the choice of workers, and for the accounting of load."""

    def __init__(self, env: Environment, host: Host, name: str) -> None:
        self._env, self._report = env, env.checker.report
        self._name = name
        self._host = host
        self._reserved: defaultdict[str, dict[str, Reservation]] = defaultdict(dict)
        """By worker and attempt, the open reservations."""
        self._to_check: dict[str, str] = {}
        """The workers whose load has to be checked after this step, each with the attempt that last changed it."""
        self._ended_routers: set[str] = set()

    def start(self) -> None:
        for store in self._host.engine.stores.values():
            self._host.engine.watch(store.machine, partial(self._check_step, store.machine))
        self._host.engine.watch(ATTEMPT, self._attempt_changed)
        self._host.engine.watch(ROUTER, self._router_changed)
        for attempt in self._host.engine.store(ATTEMPT).open.values():  # These were restored after a restart.
            self._attempt_changed(attempt, attempt)

    def _check_step(self, machine: Machine[Any], before: Entity[Any], after: Entity[Any]) -> None:
        report_failed_assertion(self._env.checker, self._name, self._host.engine, after)
        if broken := broken_rule(machine, before, after):
            self._report("stray_event", self._name, after.key, broken)
        failure = after.failure
        if failure is not before.failure and failure and failure.code == "exception" and machine.is_built_in:
            self._report("stray_event", self._name, after.key, f"{machine.name} {after.key} raised {failure.message}")

    def _attempt_changed(self, before: Entity[AttemptData], after: Entity[AttemptData]) -> None:
        for reservation in after.data.legs:
            if reservation.held and after.state in UNFINISHED:
                self._reserved[reservation.worker][after.key] = reservation
            else:
                self._reserved[reservation.worker].pop(after.key, None)
            if before.state == NEW and (unfit := self._unfit(reservation.worker)):
                self._report(
                    "stale_peer", self._name, after.key, f"attempt {after.key} went to {reservation.worker}, {unfit}"
                )
            self._to_check[reservation.worker] = after.key
        self._host.to_refresh[self._check_load] = None
        if after.failure and after.failure.code in _HANG_S and before.state in UNFINISHED:
            self._check_for_hang(before, after.failure, after.since - before.since)

    def _check_for_hang(self, attempt: Entity[AttemptData], failure: Failure, waited_s: float) -> None:
        """Report an attempt that has run out of time, unless a recent fault or a quarantine can explain that."""
        limit_s = _HANG_S[failure.code] - _SLACK_S
        if waited_s > limit_s and not self._is_excused(waited_s, min(limit_s, _QUIET_S)):
            workers = " and ".join(name_of(reservation.worker) for reservation in attempt.data.legs)
            why = f"attempt {attempt.key} got no answer from {workers}, with no fault to blame: {failure.message}"
            self._report("hang", self._name, attempt.key, why)

    def _is_excused(self, waited_s: float, recent_s: float) -> bool:
        """Return whether a quarantine, a fault in the last `recent_s` or long delays of writes can explain a wait.

        A fault on any node counts, because a worker's loop may wait for any other node.
        """
        env, writes = self._env, self._env.data_plane
        return (
            env.scheduler.now - max(env.quiet_since, writes.failed_at) <= recent_s
            or writes.delay_within(recent_s) > _SLACK_S
            or writes.delay_within(waited_s) > recent_s
            or env.has_quarantine()
        )

    def _router_changed(self, _: Entity[Any], router: Entity[Any]) -> None:
        if router.state != LIVE:
            self._ended_routers.add(router.key)
            self._host.to_refresh[self._check_load] = None

    def _unfit(self, key: str) -> str | None:
        """Return why a worker should not have been given a new attempt, or None if it was fit for one."""
        workers = self._host.engine.store(WORKER)
        worker = workers.get(key)
        if worker is None or worker.state != NORMAL or (endpoint := worker.data.endpoint) is None:
            return f"which is {worker.state if worker else 'unknown'}"
        if endpoint.headless:
            return "which is headless"
        if endpoint.max_requests is not None and len(self._reserved[key]) > endpoint.max_requests:
            return "which is full"
        others = (w.data.endpoint for w in workers.open.values() if w.state == NORMAL) if endpoint.followers else ()
        followers = {other.id for other in others if other and other.headless and other.instance == endpoint.instance}
        return "which lacks a follower" if len(followers) < endpoint.followers else None

    def _check_load(self) -> None:
        """Compare workers' loads with their reservations. This runs once the load tracker has seen the step."""
        routers, self._ended_routers = self._ended_routers, set()
        for request in self._host.engine.store(REQUEST).open.values() if routers else ():
            if request.data.registration in routers and not REQUEST.states[request.state].final:
                self._report("load_drift", self._name, request.key, f"request {request.key} has outlived its router")
        workers, self._to_check = self._to_check, {}
        tracker = self._host.service(ServingService).load_tracker
        for worker, attempt in workers.items():
            tracked = tracker and tracker.loads.get(worker)
            legs = self._reserved[worker].values()
            expected = (
                sum(reservation.tokens for reservation in legs),
                sum(reservation.kv for reservation in legs),
                len(legs),
            )
            if tracked and (load := (tracked.tokens, tracked.kv, len(tracked.attempts))) != expected:
                message = f"{worker} has a load of {load}, but its reservations add up to {expected}"
                self._report("load_drift", self._name, attempt, message)
