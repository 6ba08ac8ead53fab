"""The methods of `Node` for users' own machines."""

from typing import Any

from ...events import Event, Record
from ...fsm.machine import Machine
from ...fsm.table import D, Entity
from ..core import Host, Waiting, awaitable, blocking, log_waits
from ..entity_wait import EntityWaits, check_state


class MachineCalls:
    """A base class of `Node`."""

    _host: Host

    def submit(self, machine: Machine[Any], key: str, event: Event, *, expect: int | None = None) -> Record[Event]:
        """Give an event to an entity. Any events that its reactions submit are applied before this returns.

        On a durable node, this returns once they are stored. If the log is far behind, it first waits up to 5 s.

        Args:
            machine: One of the node's `machines`.
            key: The entity's key. An event with an edge from `NEW` creates the entity.
            event: An event that the machine has an edge for.
            expect: The `version` that the entity must have, or 0 if there must be no entity yet.

        Returns:
            The event's record. Its `verdict` and `reason` say whether the event was applied.

        Raises:
            ConflictError: The entity's version is not `expect`. Nothing is recorded.
            ValueError: The node does not have the machine, the machine has no edge for the event, or the event could
                not be read back from a log.
            LogError: The log cannot be written. If a durable node finds that out while it stores this event, the event
                has been applied, and is stored once the log recovers.
            RuntimeError: The node is closed, or is a standby.
        """
        host = self._host
        if not host.log_writer.is_keeping_up():
            log_waits.wait_for_log(host)
        record = host.submit_new_work(machine, key, event, expect)
        if host.durable:
            log_waits.wait_stored(host, record.seq)
        return record

    async def submit_async(
        self, machine: Machine[Any], key: str, event: Event, *, expect: int | None = None
    ) -> Record[Event]:
        """The awaitable twin of `submit`. Cancelling it withdraws the event only if that is not yet submitted."""
        host = self._host
        if not host.log_writer.is_keeping_up():
            await log_waits.wait_for_log_async(host)
        record = host.submit_new_work(machine, key, event, expect)
        await log_waits.wait_stored_async(host, record.seq if host.durable else 0)
        return record

    def get(self, machine: Machine[D], key: str) -> Entity[D] | None:
        """Return the entity of that `machine` with that `key`, or None if there is none or its tombstone is gone."""
        if type(key) is not str:
            raise ValueError(f"a key is text, not {key!r}")
        self._host.driver.note_poll()
        with self._host.lock:
            return self._host.current_store(machine).get(key)

    def entities(self, machine: Machine[D], *, state: str | None = None) -> list[Entity[D]]:
        """Return the entities of a `machine`, with the finished ones that are still kept as tombstones.

        With `state`, return only those in that state or in one nested in it. After the first such call, entities in
        other states do not slow it down.

        Raises:
            ValueError: The node does not have the machine, or the machine does not have the state.
        """
        self._host.driver.note_poll()
        with self._host.lock:
            store = self._host.current_store(machine)
            check_state(store.machine, state)
            return store.in_state(state)

    @blocking
    def wait(
        self, machine: Machine[D], key: str, *, state: str | None = None, timeout: float | None = None
    ) -> Waiting[Entity[D]]:
        """Wait until an entity is in `state`, in a state of a higher rank, or in a final state.

        The entity need not exist yet. On a durable node, this returns once the entity is stored.

        Args:
            machine: One of the node's `machines`.
            key: The entity's key.
            state: The state to wait for. By default it waits for a final state.
            timeout: The seconds to wait, or None for no limit.

        Returns:
            The entity as it was at that moment. Check its `state`, since it may have failed.

        Raises:
            TimeoutError: The time ran out.
            ValueError: The node does not have the machine, or the machine does not have the state.
            RuntimeError: The node is closed, or is a standby.
        """
        host = self._host
        entity = yield from host.service(EntityWaits).wait(machine, key, state, timeout)
        if host.durable:
            yield from log_waits.until_stored(host, host.engine.completed_seq)
        return entity

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""
