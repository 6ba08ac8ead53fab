"""Finds the workers that answer heartbeats while their work stands still, and members that have left unheard."""

import math
from typing import Any

from ...events.event import Failure
from ..engine import Engine
from ..machine import Machine
from ..router.router import LIVE, ROUTER
from ..table import Entity
from ..worker.hints import Probe, Pulse
from ..worker.worker import WORKER, Moving, Stalled
from .attempt import ATTEMPT, UNFINISHED
from .ledger import Account, Ledger

_PROBES_PER_TIMEOUT = 4
_LONGEST_PAUSE_S = 30


class Watchdog:
    """Like silence, a stall is counted in our own beats, so a pause of ours blames nobody."""

    def __init__(self, engine: Engine, ledger: Ledger, stall_s: float, heartbeat_s: float) -> None:
        self.beats = 0
        self._engine = engine
        self._accounts = ledger.accounts
        self._stall_s = stall_s
        self._beats_to_stall = stall_s / heartbeat_s
        self._beats_to_probe = math.ceil(min(stall_s / _PROBES_PER_TIMEOUT, _LONGEST_PAUSE_S) / heartbeat_s)
        self._still: dict[Account, tuple[int, int] | None] = {}
        """The workers that have work to do, and for each the beat since which its count of progress has stood."""
        self._stalled: dict[Account, tuple[int, int]] = {}

    def beat(self) -> list[tuple[str, Probe]]:
        """The probes to send, and to which peers."""
        self.beats += 1
        self._stalled = {account: mark for account, mark in self._stalled.items() if account.key in self._accounts}
        if self.beats % self._beats_to_probe:
            return [self._probe(WORKER, account.worker) for account in self._stalled]
        self._still = {account: self._still.get(account) for account in self._with_work()}
        routers = [router for router in self._engine.population(ROUTER).open.values() if router.state == LIVE]
        probes = [self._probe(WORKER, account.worker) for account in self._accounts.values()]
        return probes + [self._probe(ROUTER, router) for router in routers]

    def hear(self, account: Account, pulse: Pulse, now: float) -> None:
        progress = pulse.steps + account.advances
        if account in self._stalled:
            since, stood_at = self._stalled[account]
            # With its work called off, an engine may have no way to show progress, so it gets another chance.
            if progress > stood_at or (not pulse.deaf and pulse.beat - since >= self._beats_to_stall):
                del self._stalled[account]
                self._engine.submit(WORKER, account.key, Moving(), now)
        elif account in self._still:
            mark = self._still[account]
            if mark is None or progress > mark[1] or pulse.waiting:
                self._still[account] = (self.beats, progress)
            elif progress == mark[1] and pulse.beat - mark[0] >= self._beats_to_stall and account.attempts:
                del self._still[account]
                self._stalled[account] = (self.beats, progress)
                why = f"{account.endpoint.name} has work, but has reported no progress() for {self._stall_s:g} s"
                self._engine.submit(WORKER, account.key, Stalled(Failure("stalled", why, pulse.sender)), now)

    def _probe(self, machine: Machine[Any], member: Entity[Any]) -> tuple[str, Probe]:
        return member.data.peer, Probe("worker" if machine is WORKER else "router", member.key, self.beats)

    def _with_work(self) -> list[Account]:
        """A worker knows when an assignment waits for another. Where it has none, it is one leg's turn at a time."""
        workers: dict[str, None] = {}
        for attempt in self._engine.population(ATTEMPT).open.values():
            if attempt.state in UNFINISHED:
                legs = attempt.data.legs
                if not attempt.data.task.assign:
                    legs = (next((leg for leg in legs if leg.tokens), legs[-1]),)
                workers.update((leg.worker, None) for leg in legs if leg.held)
        return [self._accounts[worker] for worker in workers if worker in self._accounts]
