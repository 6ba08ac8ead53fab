"""The service for users' own machines."""

import hashlib
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..events.codec import encode
from ..events.event import Message
from ..events.text import failure_from
from ..fsm import NO_DEADLINE, Work, WorkFailed
from ..fsm.engine import PendingEffect
from ..fsm.entity_store import EntityStore
from .core import Host, Service
from .options import NodeOptions


class UserMachineService(Service):
    """Runs users' effect handlers on threads, and submits what they return or raise as events."""

    def __init__(self, host: Host, options: NodeOptions) -> None:
        super().__init__()
        self._host = host
        self._handlers = dict(options.effects)
        self._running: set[str] = set()
        for kind in self._handlers:
            if not issubclass(kind, Work):
                raise TypeError(f"effects= takes subclasses of Work, and {kind.__name__} is not one")
        self.effect_handlers = dict.fromkeys(self._handlers, self._start_work)

    def is_in_use(self) -> bool:
        return any(_can_change(store) for store in self._host.engine.stores.values() if not store.machine.is_built_in)

    def _start_work(self, work: Work, pending: PendingEffect) -> None:
        digest = hashlib.sha256(encode((type(work).__name__, work))).hexdigest()[:12]
        work_id = f"{pending.machine}/{pending.key}/{pending.seq}/{digest}"
        if work_id not in self._running:
            self._running.add(work_id)
            self._host.driver.run_effect_handler(partial(self._run_work, replace(work, id=work_id), pending))

    def _run_work(self, work: Work, pending: PendingEffect) -> None:
        host = self._host
        try:
            outcome = self._handlers[type(work)](work)
        except Exception as error:
            outcome = WorkFailed(failure_from(error))
        with host.lock:
            self._running.discard(work.id)
            if outcome is None or not host.is_running():
                return
            cause = (host.engine.node, pending.seq)
            try:
                host.submit(pending.machine, pending.key, outcome, cause)
            except ValueError as error:
                host.submit(pending.machine, pending.key, WorkFailed(failure_from(error)), cause)


def _can_change(store: EntityStore[Any]) -> bool:
    """Return whether the machine can still get an event from a peer, a deadline or an effect handler."""
    if any(issubclass(event, Message) for event in store.machine.events):
        return True
    states = (store.states[entity.state] for entity in store.open.values())
    return any(state.owes or state.entered or state.deadline not in (None, NO_DEADLINE) for state in states)
