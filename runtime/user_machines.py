"""The service for users' own machines, which runs their effect handlers."""

import logging
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, cast

from msgspec.structs import replace

from ..events.event import Event, Message
from ..events.text import failure_from
from ..fsm import Entity, Work, WorkFailed
from ..fsm.effects import work_digest
from ..fsm.engine import PendingEffect
from ..fsm.entity_store import EntityStore
from ..fsm.state_tree import entry_into
from .core import Host, Service
from .core.user_calls import LoopEndedError, call_user, current_call
from .options import NodeOptions

_MAX_NAMED = 20
"""How many pieces of unfinished work the message about them names."""
_START_PAUSE_S = 0.05
"""How long the first work after a restart waits, so that `Node(...)` has returned and its handlers can use the node."""
_START_S = 10
"""For this long after a restart, owed work that raises one of `_UNASSIGNED` is repeated, and its entity does not fail.

No pause can ensure that the program has assigned the variable through which a handler uses the node.
"""
_UNASSIGNED = (NameError, AttributeError)

_logger = logging.getLogger("kvratchet")


@dataclass(slots=True, eq=False)
class _Queue:
    """The work of one key. The first job is running."""

    jobs: deque[PendingEffect] = field(default_factory=deque[PendingEffect])
    owed_ids: set[str] = field(default_factory=set[str])
    """The ids of the jobs that come from `owes`, whose repeats are dropped."""
    left_at: dict[str, int] = field(default_factory=dict[str, int])
    """By state, the record by which the entity last left it."""


class UserMachineService(Service):
    """Runs each entity's work in order, and submits what a handler returns or raises as an event."""

    def __init__(self, host: Host, options: NodeOptions) -> None:
        super().__init__()
        self._host = host
        self._handlers = dict(options.effects)
        for kind in self._handlers:
            if not issubclass(kind, Work):
                raise TypeError(f"effects= takes subclasses of Work, and {kind.__name__} is not one")
        self.effect_handlers = dict.fromkeys(self._handlers, self._add)
        self._runner = host.driver.async_runner()
        self._queues: dict[tuple[str, str], _Queue] = {}
        self._restarted_at = -math.inf
        self._must_pause = self._is_finishing = False
        for store in host.engine.user_stores if self._handlers else ():
            store.watchers.append(partial(self._note_move, store.name))

    def start(self) -> None:
        driver = self._host.driver
        if self._host.engine.seq and not driver.is_simulated:  # A simulation starts no work before the node is made.
            self._restarted_at, self._must_pause = driver.now(), True

    def is_in_use(self) -> bool:
        return bool(self._queues) or any(map(_can_change, self._host.engine.user_stores))

    def would_block_handlers(self) -> bool:
        """Return whether the caller is on the event loop that the `async` handlers need."""
        return self._runner.is_current() and any(map(iscoroutinefunction, self._handlers.values()))

    def finish(self, timeout: float) -> None:
        """Wait for the queued work. Owed work that has not begun is skipped if a restart will ask for it again."""
        host, own = self._host, current_call.get()

        def is_done() -> bool:
            is_idle = len(self._queues) <= 1 and all(queue is own for queue in self._queues.values())
            return is_idle and (host.log_writer.error is not None or not any(host.effects_awaiting_log()))

        if self._handlers and not self.would_block_handlers():
            self._is_finishing = True
            host.waits.wait(host.log_writer, is_done, timeout)

    def close(self) -> None:
        self._runner.stop()
        with self._host.lock:
            if isinstance(own := current_call.get(), _Queue) and own in self._queues.values():
                own.jobs.popleft()  # This is the job that is closing the node.
            jobs = [*(job for queue in self._queues.values() for job in queue.jobs), *self._host.effects_awaiting_log()]
            left = [job for job in jobs if isinstance(job.effect, Work) and not self._is_still_owed(job)]
            self._queues.clear()
        if left:
            names = [f"{type(job.effect).__name__} of {job.machine} {job.key}" for job in left[:_MAX_NAMED]]
            _logger.error(
                "%s closed with %d effects unfinished, which a restart will not repeat: %s. To finish them, give"
                " close() a longer timeout. On an event loop, use aclose()",
                *(self._host.engine.node, len(left), ", ".join(names if len(left) <= _MAX_NAMED else [*names, "..."])),
            )

    def _is_still_owed(self, job: PendingEffect) -> bool:
        """Return whether the entity is still in the visit to a state whose `owes` asked for this job."""
        store = self._host.engine.stores[job.machine]
        if not job.is_owed or (entity := store.open.get(job.key)) is None:
            return False
        return store.machine.tree.encloses(job.state, entity.state) and entry_into(job.state, entity)[1] == job.seq

    def _add(self, work: Work, pending: PendingEffect) -> None:
        work_id = f"{pending.machine}/{pending.key}/{pending.seq}/{work_digest(work)}"
        if (queue := self._queues.get(entity := (pending.machine, pending.key))) is None:
            queue = self._queues[entity] = _Queue()
        if pending.is_owed:
            if work_id in queue.owed_ids:
                return
            queue.owed_ids.add(work_id)
        queue.jobs.append(replace(pending, effect=replace(work, id=work_id)))
        if len(queue.jobs) == 1:
            self._start_next(entity, queue)

    def _start_next(self, entity: tuple[str, str], queue: _Queue) -> None:
        if not queue.jobs:
            del self._queues[entity]
            if self._is_finishing:
                self._host.waits.wake(self._host.log_writer)
        elif not self._host.is_closing:
            self._host.driver.run_effect_handler(partial(self._run, queue, queue.jobs[0]))

    def _run(self, queue: _Queue, job: PendingEffect) -> None:
        done = partial(self._end, queue, job)
        if self._must_pause:
            with self._host.lock:  # The constructor holds it while it resumes the entities.
                pass
            self._host.driver.sleep(_START_PAUSE_S)
            self._must_pause = False
        if self._is_finishing and self._can_wait_for_restart(queue):
            done(None, None)
        elif not self._host.is_closing:
            call = partial(self._handlers[type(job.effect)], job.effect)
            call_user(self._host.driver, self._runner, queue, call, done)

    def _can_wait_for_restart(self, queue: _Queue) -> bool:
        """Return whether a restart would ask for every job in the queue, so that skipping one keeps their order."""
        with self._host.lock:
            return all(map(self._is_still_owed, queue.jobs))

    def _end(self, queue: _Queue, job: PendingEffect, result: object, error: BaseException | None) -> None:
        host = self._host
        with host.lock:
            # While the node closes, it refuses a handler's own calls. That is no reason to fail the entity.
            if not host.is_running() or (error is not None and host.is_closing):
                return
            try:
                is_too_early = isinstance(error, _UNASSIGNED) and host.driver.now() < self._restarted_at + _START_S
                if job.is_owed and (is_too_early or isinstance(error, LoopEndedError)):
                    self._warn(job, f"will be repeated, because {error}")
                elif error is not None:
                    host.engine.last_error = error
                    self._submit(queue, job, WorkFailed(failure_from(error)))
                elif result is not None:
                    self._submit(queue, job, cast(Event, result))
            finally:
                queue.owed_ids.discard(cast(Work, queue.jobs.popleft().effect).id)
                self._start_next((job.machine, job.key), queue)

    def _submit(self, queue: _Queue, job: PendingEffect, event: Event) -> None:
        """Give a handler's event to the entity that asked for the work, or record why it is not given."""
        engine = self._host.engine
        store, cause = engine.stores[job.machine], (engine.node, job.seq)
        try:
            event = store.validated(job.key, event)
        except ValueError as error:
            event = WorkFailed(failure_from(error))
        why = _why_too_late(store, queue, job, event)
        if why is not None and isinstance(event, WorkFailed):
            self._warn(job, f"failed, but {why}: {event.failure.message}")
        with self._host.step() as step:
            if why is None:
                record = engine.submit(job.machine, job.key, event, step.now, cause, is_decoded=True)
                if job.is_owed and isinstance(event, WorkFailed) and record.before == record.after:
                    _leave_to_resend(engine.effects, record.seq)
            else:
                engine.refuse(job.machine, job.key, event, why, step.now, cause)

    def _note_move(self, machine: str, before: Entity[Any], after: Entity[Any]) -> None:
        if before.state != after.state and (queue := self._queues.get((machine, after.key))) is not None:
            left = {before.state, *(parent[0] for parent in before.parents)} - {parent[0] for parent in after.parents}
            queue.left_at.update(dict.fromkeys(left, after.seq))

    def _warn(self, job: PendingEffect, what: str) -> None:
        names = type(job.effect).__name__, job.machine, job.key
        self._host.driver.run_logging(partial(_logger.warning, "%s of %s %r %s", *names, what))


def _leave_to_resend(effects: deque[PendingEffect], seq: int) -> None:
    """Drop the owed work that a record has asked for, so that it is repeated only after a pause."""
    kept = [job for job in effects if not (job.is_owed and job.seq == seq and isinstance(job.effect, Work))]
    effects.clear()
    effects.extend(kept)


def _why_too_late(store: EntityStore[Any], queue: _Queue, job: PendingEffect, event: Event) -> str | None:
    """Return why the entity under the job's key must not get this outcome, or None if it may."""
    if (entity := store.get(job.key)) is None:
        return None
    if entity.created_seq > job.seq:
        return "the work was for an earlier entity under this key"
    if isinstance(event, WorkFailed):
        has_left = queue.left_at.get(job.state, 0) > job.seq or not store.machine.tree.encloses(job.state, entity.state)
        # Entering a state afresh asks for its owed work afresh, and only the new try counts.
        if has_left or (job.is_owed and entry_into(job.state, entity)[1] > job.seq):
            return f"the entity has left {job.state} since it asked for the work"
    return None


def _can_change(store: EntityStore[Any]) -> bool:
    """Return whether the machine can still get an event from a peer, a deadline or an effect handler."""
    if any(issubclass(event, Message) for event in store.machine.events):
        return True
    return any(store.machine.tree.can_change(entity.state) for entity in store.open.values())
