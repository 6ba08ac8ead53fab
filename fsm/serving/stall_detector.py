"""Finds the workers that answer heartbeats while their work stands still, and members that have left unheard."""

import math
from dataclasses import dataclass
from typing import Any

from ...events.event import Failure
from ..engine import Engine
from ..machine import Machine
from ..table import Entity
from .attempt import ATTEMPT, UNFINISHED
from .load_tracker import LoadTracker, WorkerLoad
from .router import LIVE, ROUTER
from .unlogged_messages import Probe, Pulse
from .worker import WORKER, Moving, Stalled

_PROBES_PER_TIMEOUT = 4
_LONGEST_PAUSE_S = 30


@dataclass(slots=True)
class _Mark:
    """A worker's count of progress, and what has happened since that last rose."""

    progress: int
    still_probes: int = 0
    stalls: int = 0
    deaf_pulses: int = 0
    """How many in a row have said that the engine leaves its changes unread."""


class StallDetector:
    """Like silence, a stall is counted in our own beats, so a pause of ours blames nobody."""

    def __init__(self, engine: Engine, ledger: LoadTracker, stall_s: float, heartbeat_s: float) -> None:
        self.beats = 0
        self._engine = engine
        self._accounts = ledger.loads
        self._stall_s = stall_s
        self._beats_to_stall = stall_s / heartbeat_s
        self._beats_to_probe = math.ceil(min(stall_s / _PROBES_PER_TIMEOUT, _LONGEST_PAUSE_S) / heartbeat_s)
        self._marks: dict[WorkerLoad, _Mark] = {}
        self._busy: set[WorkerLoad] = set()
        self._stalled: dict[WorkerLoad, int] = {}
        """The beat from which each may have another chance."""

    def beat(self) -> list[tuple[str, Probe]]:
        """The probes to send, and to which peers."""
        self.beats += 1
        self._stalled = {account: beat for account, beat in self._stalled.items() if account.key in self._accounts}
        if self.beats % self._beats_to_probe:
            return [self._probe(WORKER, account.worker) for account in self._stalled]
        self._marks = {account: mark for account, mark in self._marks.items() if account.key in self._accounts}
        self._busy = self._with_work()
        routers = [router for router in self._engine.store(ROUTER).open.values() if router.state == LIVE]
        probes = [self._probe(WORKER, account.worker) for account in self._accounts.values()]
        return probes + [self._probe(ROUTER, router) for router in routers]

    def hear(self, account: WorkerLoad, pulse: Pulse, now: float) -> None:
        progress, mark = pulse.steps + account.advances, self._marks.get(account)
        has_moved = mark is None or progress > mark.progress
        if mark is None or has_moved:
            mark = self._marks[account] = _Mark(progress)
        # An idle engine that reads its changes again after a long gap has recovered, though it has no step to report.
        has_recovered = mark.deaf_pulses > 1 and not pulse.deaf and account not in self._busy
        mark.deaf_pulses = mark.deaf_pulses + 1 if pulse.deaf else 0
        if account in self._stalled:
            # With its work called off, an engine may have no way to show progress, so it gets another chance.
            if has_moved or (not pulse.deaf and pulse.beat >= self._stalled[account]):
                del self._stalled[account]
                self._engine.submit(WORKER, account.key, Moving(), now)
        elif pulse.waiting or has_recovered:
            mark.still_probes = 0
        elif account in self._busy and pulse.beat == self.beats - self.beats % self._beats_to_probe:
            self._busy.remove(account)
            mark.still_probes += 1  # idle times between do not clear it, or impatient clients would hide a stall
            if (mark.still_probes - 1) * self._beats_to_probe >= self._beats_to_stall:
                self._stall(account, mark, now)

    def _stall(self, account: WorkerLoad, mark: _Mark, now: float) -> None:
        self._stalled[account] = self.beats + math.ceil(self._beats_to_stall * 2**mark.stalls)
        mark.stalls, mark.still_probes = mark.stalls + 1, 0
        why = f"{account.endpoint.name} has work, but has reported no progress() for {self._stall_s:g} s"
        self._engine.submit(WORKER, account.key, Stalled(Failure("stalled", why, account.worker.data.peer)), now)

    def _probe(self, machine: Machine[Any], member: Entity[Any]) -> tuple[str, Probe]:
        return member.data.peer, Probe("worker" if machine is WORKER else "router", member.key, self.beats)

    def _with_work(self) -> set[WorkerLoad]:
        """A worker knows when an assignment waits for another. Where it has none, it is one leg's turn at a time."""
        workers: set[str] = set()
        for attempt in self._engine.store(ATTEMPT).open.values():
            if attempt.state in UNFINISHED:
                legs = attempt.data.legs
                if not attempt.data.task.assign:
                    legs = (next((leg for leg in legs if leg.tokens), legs[-1]),)
                workers.update(leg.worker for leg in legs if leg.held)
        return {self._accounts[worker] for worker in workers if worker in self._accounts}
