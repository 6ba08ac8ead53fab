"""Passes a node's stored records to users' functions, and keeps each one's position in the log."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ...events.log.reading import UnfitEventError, decode_typed, read_page
from ...events.log.store import DamagedLogError, DeposedError, DroppedError, LogError, Position
from ...events.peers import check_name, name_of
from .delivery import Delivery, RecordFunction
from .host import Host
from .service import Service
from .waits import Waiting, run_blocking

_SAVE_EVERY_S = 0.2
"""How often a position is stored. A save for each record would double the syncs of a durable node."""
_FLUSH_S = 0.05

T = TypeVar("T")


def _on_log_thread(host: Host, call: Callable[[], T]) -> Waiting[T]:
    """Make a call on the log's thread, which alone may use the store, and return its result."""
    results, errors = list[T](), list[LogError]()

    def job() -> None:
        try:
            results.append(call())
        except LogError as error:
            errors.append(error)
        with host.lock:
            host.waits.wake(job)

    with host.lock:
        if not host.is_closed:
            host.driver.run_log_write(job)
    if not (yield host.until(job, lambda: results or errors, None)):
        raise DeposedError(f"node {host.engine.node} has stopped")
    if errors:
        raise errors[0]
    return results[0]


class LogFollower(Delivery):
    """One running follower."""

    def __init__(self, host: Host, name: str, function: RecordFunction, keep_bytes: float) -> None:
        super().__init__(host, f"follower {name}", function)
        stored = host.log_writer.positions.get(name)
        self.name = name
        self.position = stored.seq if stored else None
        """The last record that the function has returned from. It is None until a new follower is registered."""
        self._keep_bytes = keep_bytes
        self._saved = stored
        self._saved_at = host.driver.now()
        self._stream = name_of(host.peer)
        self._machines = {name: store.machine for name, store in host.engine.stores.items()}

    def has_reached(self, seq: int) -> bool:
        return self.position is not None and self.position >= seq

    def save(self) -> None:
        """Store the position, on the log's thread. A new follower starts before the oldest record that is kept."""
        writer = self._host.log_writer
        if self.position is None:
            self.position = writer.log.truncated_through(self._stream)
        if (position := Position(self.position, self._keep_bytes)) != self._saved:
            writer.log.save_position(self._stream, self.name, position)
            self._saved = writer.positions[self.name] = position

    def _is_behind(self) -> bool:
        return not self.has_reached(self._host.log_writer.stored_seq)

    def _is_saved(self) -> bool:
        return self.position is not None and self._saved == Position(self.position, self._keep_bytes)

    def _has_more(self) -> bool:
        return self._is_behind() or not self._is_saved()

    def _deliver_some(self) -> None:
        host = self._host
        try:
            if self._saved is None:
                self._save_now()
            host.waits.wait(self, lambda: self.is_stopped or self._is_behind(), self._time_to_save())
            if self._is_behind() and not self.is_stopped:
                self._deliver_page()
            self._save_if_due()
        except (DamagedLogError, DeposedError, DroppedError, UnfitEventError) as error:
            self._give_up(error)
        except LogError as error:
            self._pause_after(error, "cannot use the log, and will try again")

    def _deliver_page(self) -> None:
        log, after = self._host.log_writer.log, self.position or 0
        for batch in run_blocking(_on_log_thread(self._host, partial(read_page, log, self._stream, after))):
            for record in decode_typed(log, batch, self._machines, after):
                if not self._deliver(record):
                    return
                with self._host.lock:
                    self.position = record.seq
                    self._host.waits.wake(self)
                self._save_if_due()

    def _time_to_save(self) -> float:
        return self._saved_at + _SAVE_EVERY_S - self._host.driver.now()

    def _save_if_due(self) -> None:
        if self._time_to_save() <= 1e-6:
            self._save_now()

    def _save_now(self) -> None:
        run_blocking(_on_log_thread(self._host, lambda: None if self.is_stopped else self.save()))
        self._saved_at, self.error = self._host.driver.now(), None
        with self._host.lock:
            self._host.waits.wake(self)


class Followers(Service):
    """A node's followers."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self._host = host
        self._running: dict[str, LogFollower] = {}

    def add(self, name: str, function: RecordFunction, keep_gb: float) -> LogFollower:
        host = self._host
        name = check_name(name, "a follower")
        if not keep_gb >= 0:
            raise ValueError(f"keep_gb is a number of gigabytes, or math.inf for no limit, not {keep_gb!r}")
        with host.lock:
            host.check_open()
            if (earlier := self._running.get(name)) and (earlier.is_running or not earlier.is_stopped):
                raise ValueError(f"a follower named {name} is running already")
            follower = self._running[name] = LogFollower(host, name, function, keep_gb * 1e9)
            # This is queued at once, so that retention keeps every record that is written from here on.
            host.driver.run_log_write(partial(_save_if_possible, follower))
            host.stored_listeners[self], host.max_flush_s = self._wake_all, _FLUSH_S
            if host.is_running():
                with host.step():
                    host.flush()
            follower.wake()
        return follower

    def catch_up(self, follower: LogFollower, timeout: float | None, *, while_healthy: bool = False) -> Waiting[bool]:
        """Wait until a follower has had every record so far, or has stopped. Return whether it has had them."""
        host = self._host
        with host.lock:
            if (seq := host.engine.completed_seq) > host.log_writer.stored_seq and host.is_running():
                host.flush()

        def is_over() -> object:
            is_failing = while_healthy and (follower.error or host.log_writer.error)
            return follower.has_reached(seq) or follower.is_stopped or is_failing

        yield host.until(follower, is_over, timeout)
        return follower.has_reached(seq)

    def close_follower(self, follower: LogFollower, timeout: float | None) -> Waiting[None]:
        """Stop a follower, wait for the call that is under way, and store its position."""
        host = self._host
        with host.lock:
            follower.stop()
        if not follower.is_held_up_by_caller():
            yield host.until(follower, lambda: not follower.is_running, timeout)
        if self._running.get(follower.name) is follower:
            with suppress(LogError):  # The follower then gets its last records again.
                yield from _on_log_thread(host, follower.save)

    def remove(self, name: str, timeout: float | None) -> Waiting[bool]:
        """Stop a follower and delete its position. Return whether there was one."""
        host, writer = self._host, self._host.log_writer
        with host.lock:
            host.check_open()
        if follower := self._running.get(name):
            yield from self.close_follower(follower, timeout)
            self._running.pop(name, None)

        def delete() -> bool:
            writer.log.save_position(name_of(host.peer), name, None)
            return writer.positions.pop(name, None) is not None

        return (yield from _on_log_thread(host, delete))

    def is_in_use(self) -> bool:
        return any(follower.is_running for follower in self._running.values())

    def finish(self, timeout: float) -> None:
        """Let the followers catch up while they may still call the node."""
        end = self._host.driver.now() + timeout
        for follower in list(self._running.values()):
            if not follower.is_held_up_by_caller():
                run_blocking(self.catch_up(follower, end - self._host.driver.now(), while_healthy=True))

    def stop(self) -> None:
        with self._host.lock:
            for follower in self._running.values():
                follower.abandon()
                self._host.driver.run_log_write(partial(_save_if_possible, follower))

    def _wake_all(self) -> None:
        for follower in self._running.values():
            self._host.waits.wake(follower)
            follower.wake()


def _save_if_possible(follower: LogFollower) -> None:
    with suppress(LogError):  # It tries again by itself, or else gets its last records again after a restart.
        follower.save()
