"""The step, which is how a service changes a node's state."""

from collections.abc import Callable
from typing import Any, Self

from ...events.event import Event
from ...events.record import Record
from ...fsm.engine import Engine
from ...fsm.machine import Machine


class Step:
    """One change of a node's state: some events, and all that follows from them.

        with host.lock, host.step() as step:
            step.submit(MACHINE, key, event)

    When the block ends, the effects are carried out, the handles are refreshed, the records go to the log and the
    timer is set. On a durable node, the effects wait until their records are stored.

    The step does not take the lock itself. Ctrl-C can interrupt an `__exit__` that is written in Python, and the lock
    would then never be released.
    """

    __slots__ = ("_engine", "_finish", "now")

    def __init__(self, engine: Engine, now: float, finish: Callable[[float], None]) -> None:
        self.now = now
        """The time of all of its records."""
        self._engine = engine
        self._finish = finish

    def submit(self, machine: Machine[Any] | str, key: str, event: Event) -> Record[Event]:
        return self._engine.submit(machine, key, event, self.now)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self._finish(self.now)
