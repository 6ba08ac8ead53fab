"""Runs users' effect handlers, and turns what they return or raise into events."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..events.codec import encode
from ..events.event import Event
from ..events.text import failure_from
from ..fsm.effects import Work
from ..fsm.engine import Asked
from ..fsm.table import WorkFailed
from .core.host import Host

Handlers = Mapping[type[Any], Callable[[Any], Event | None]]


class WorkRunner:
    def __init__(self, host: Host, handlers: Handlers) -> None:
        self._host = host
        self._handlers = dict(handlers)
        self._running: set[str] = set()
        for kind in handlers:
            if not issubclass(kind, Work):
                raise TypeError(f"effects= takes subclasses of Work, and {kind.__name__} is not one")
            host.perform(kind, self._start)

    def _start(self, work: Work, asked: Asked) -> None:
        _, machine, key, seq = asked
        work_id = f"{machine}/{key}/{seq}/{hashlib.sha256(encode((type(work).__name__, work))).hexdigest()[:12]}"
        if work_id not in self._running:
            self._running.add(work_id)
            self._host.driver.run_effect_handler(partial(self._run, replace(work, id=work_id), machine, key, seq))

    def _run(self, work: Work, machine: str, key: str, seq: int) -> None:
        host = self._host
        try:
            outcome = self._handlers[type(work)](work)
        except Exception as error:
            outcome = WorkFailed(failure_from(error))
        with host.lock:
            self._running.discard(work.id)
            if outcome is None or not host.is_running():
                return
            cause = (host.engine.node, seq)
            try:
                host.submit(machine, key, outcome, cause)
            except ValueError as error:
                host.submit(machine, key, WorkFailed(failure_from(error)), cause)
