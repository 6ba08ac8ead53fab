"""Waits until an entity reaches a state."""

from typing import Any

from ..fsm import Entity, Machine
from ..fsm.entity_store import EntityStore
from ..fsm.table import D
from .core import Host, Service, Waiting
from .options import NodeOptions
from .user_machines import UserMachineService


class _Wait:
    """One caller's wait. It keeps the entity that ends it, which may have moved on or gone when the caller wakes."""

    def __init__(self, machine: Machine[Any], state: str | None, work: UserMachineService) -> None:
        self._work = work
        self.found: Entity[Any] | None = None
        self._machine = machine
        self._wanted = [] if state is None else machine.tree.leaves_in(state)
        self._last_rank = max((machine.ranks[leaf] for leaf in self._wanted), default=max(machine.ranks.values()))

    def check_can_block(self) -> None:
        if self._work.would_block_handlers():
            raise RuntimeError("wait() would block the event loop that the async handlers need; use wait_async()")

    def offer(self, entity: Entity[Any] | None) -> None:
        if entity is not None and self.found is None:
            machine, state = self._machine, entity.state
            if state in self._wanted or machine.states[state].final or machine.ranks[state] > self._last_rank:
                self.found = entity


class EntityWaits(Service):
    """The callers of `Node.wait`, by machine and key. A machine is watched only once somebody has waited on it."""

    def __init__(self, host: Host, options: NodeOptions) -> None:
        super().__init__()
        self._host = host
        self._waits: dict[str, dict[str, dict[_Wait, None]]] = {}

    def wait(self, machine: Machine[D], key: str, state: str | None, timeout: float | None) -> Waiting[Entity[D]]:
        host = self._host
        store = host.engine.store(machine)
        check_state(store.machine, state)
        if not isinstance(key, str):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"a key is text, not {key!r}")
        wait = _Wait(store.machine, state, host.service(UserMachineService))
        with host.lock:
            host.check_open()
            wait.offer(host.current_store(machine).get(key))
            by_key = self._waits_of(store)
            by_key.setdefault(key, {})[wait] = None
        try:
            yield host.until(wait, lambda: wait.found, timeout)
        finally:
            with host.lock:
                del by_key[key][wait]
                if not by_key[key]:
                    del by_key[key]
        if wait.found is not None:
            return wait.found
        with host.lock:
            host.check_open()
            entity = store.get(key)
        now = "does not exist" if entity is None else f"is still {entity.state}"
        raise TimeoutError(f"{store.name} {key} {now} after {timeout} s")

    def _waits_of(self, store: EntityStore[Any]) -> dict[str, dict[_Wait, None]]:
        def on_event(_: Entity[Any], after: Entity[Any]) -> None:
            for wait in self._waits[store.name].get(after.key, ()):
                wait.offer(store.get(after.key) or after)
                if wait.found is not None:
                    self._host.waits.wake(wait)

        if (by_key := self._waits.get(store.name)) is None:
            by_key = self._waits[store.name] = {}
            store.watchers.append(on_event)
        return by_key


def check_state(machine: Machine[Any], state: str | None) -> None:
    if state is not None and state not in machine.tree.by_name:
        raise ValueError(f"machine {machine.name} has no state {state!r}; there are {', '.join(machine.tree.by_name)}")
