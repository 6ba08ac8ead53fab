"""The invariants that hold after every step of a node."""

# pyright: reportPrivateUsage=false

from collections import defaultdict
from functools import partial
from typing import Any

from ..fsm.builtin import BUILT_IN
from ..fsm.machine import Machine
from ..fsm.request.attempt import ATTEMPT, Attempt
from ..fsm.request.ledger import reservation
from ..fsm.table import NEW, Entity
from ..fsm.worker.worker import NORMAL, WORKER
from .auditor import Auditor
from .driver import SimNode
from .ratchet import broken_rule


class Inspector:
    def __init__(self, auditor: Auditor, node: SimNode) -> None:
        self._report = auditor.report
        self._name = node.driver.name
        self._host = node._host
        self._reserved: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        """By worker and attempt, the open reservations."""
        self._to_add_up: dict[str, str] = {}
        for population in self._host.engine.populations.values():
            self._host.engine.watch(population.machine, partial(self._check_step, population.machine))
        self._host.engine.watch(ATTEMPT, self._attempt_changed)

    def _check_step(self, machine: Machine[Any], before: Entity[Any], after: Entity[Any]) -> None:
        if broken := broken_rule(machine, before, after):
            self._report("stray_event", self._name, after.key, broken)
        failure = after.failure
        if failure is not before.failure and failure and failure.code == "exception" and machine in BUILT_IN:
            self._report("stray_event", self._name, after.key, f"{machine.name} {after.key} raised {failure.message}")

    def _attempt_changed(self, before: Entity[Attempt], after: Entity[Attempt]) -> None:
        for leg in after.data.legs:
            worker = self._host.engine.get(WORKER, leg.worker)
            if before.state == NEW and (worker is None or worker.state != NORMAL):
                message = f"attempt {after.key} went to {leg.worker}, which is {worker.state if worker else 'unknown'}"
                self._report("stale_peer", self._name, after.key, message)
            reserved = self._reserved[leg.worker]
            reserved[after.key] = reservation(after, leg)
            if not any(reserved[after.key]):
                del reserved[after.key]
            self._to_add_up[leg.worker] = after.key
        self._host.stale[self] = None

    def _publish(self) -> None:
        """After the cascade, when the ledger has seen it too."""
        workers, self._to_add_up = self._to_add_up, {}
        for worker, attempt in workers.items():
            account = self._host.ledger and self._host.ledger.accounts.get(worker)
            open_ones = self._reserved[worker].values()
            due = (sum(tokens for tokens, _ in open_ones), sum(kv for _, kv in open_ones))
            if account and (account.tokens, account.kv) != due:
                message = f"{worker} has a load of {(account.tokens, account.kv)}, but its reservations add up to {due}"
                self._report("load_drift", self._name, attempt, message)
