"""Passes records to a user's function, in order, and repeats a record until the function returns."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction

from ...events import Event, Record
from .driver import Waiter
from .host import Host
from .user_calls import Done, LoopEndedError, call_user, current_call

RecordFunction = Callable[[Record[Event]], object]

_FIRST_PAUSE_S = 0.05
_MAX_PAUSE_S = 8.0

_logger = logging.getLogger("kvratchet")


class Delivery(ABC):
    """The base class of subscribers and followers. It has a thread only while it has something to do."""

    def __init__(self, host: Host, label: str, function: RecordFunction) -> None:
        if not callable(function) or isgeneratorfunction(function) or isasyncgenfunction(function):
            raise TypeError(f"fn must be a function that takes a record and has no yield, not {function!r}")
        self.error: BaseException | None = None
        """Why the current record has not been delivered, if a try has failed."""
        self.is_stopped = False
        self.is_running = False
        """Whether a thread is at work on it."""
        self._host = host
        self._label = label
        self._function = function
        self._runner = host.driver.async_runner()
        self._end_call: Done = lambda result, error: None
        self._pause_s = _FIRST_PAUSE_S
        self._sleeper: Waiter | None = None

    def wake(self) -> None:
        """Start delivering, unless that is under way. The caller holds the lock."""
        if not (self.is_running or self.is_stopped):
            self.is_running = True
            self._host.driver.run_delivery(self._run)

    def stop(self) -> None:
        """Make no more calls. The caller holds the lock."""
        self.is_stopped = True
        self._end_pause()
        self._host.waits.wake(self)
        if not self.is_running:
            self._runner.stop()

    def abandon(self) -> None:
        """Stop, and cancel an `async` call that is under way without waiting for it. The caller holds the lock."""
        self.stop()
        self._runner.stop()
        self._end_call(None, LoopEndedError("its node has closed"))

    def is_held_up_by_caller(self) -> bool:
        """Return whether the function cannot go on while the caller blocks: the caller is that function, or is on the
        event loop that it needs.
        """
        return current_call.get() is self or (iscoroutinefunction(self._function) and self._runner.is_current())

    def check_can_block(self) -> None:
        if current_call.get() is not self and self.is_held_up_by_caller():
            raise RuntimeError(f"this call would block the event loop that {self._label} needs; use its async twin")

    @abstractmethod
    def _deliver_some(self) -> None:
        """Deliver the next records, without the lock."""

    @abstractmethod
    def _has_more(self) -> bool:
        """Return whether `_deliver_some` has anything to do. The caller holds the lock."""

    def _run(self) -> None:
        try:
            while True:
                with self._host.lock:
                    if self.is_stopped or not self._has_more():
                        self._go_idle()
                        return
                self._deliver_some()
        except Exception:
            with self._host.lock:
                self._go_idle()
            raise

    def _go_idle(self) -> None:
        self.is_running = False
        self._host.waits.wake(self)
        if self.is_stopped:
            self._runner.stop()

    def _deliver(self, record: Record[Event]) -> bool:
        """Call the function until it returns. Return False if the delivery was stopped first."""
        while not self.is_stopped:
            if (error := self._call(record)) is None:
                self.error, self._pause_s = None, _FIRST_PAUSE_S
                return True
            if isinstance(error, LoopEndedError):
                self._give_up(error)
            else:
                self._pause_after(error, f"raised on record {record.seq}, which it will get again")
        return False

    def _call(self, record: Record[Event]) -> BaseException | None:
        """Call the function once, wait for it if it is `async`, and return what it raised."""
        host, errors, waiters = self._host, list[BaseException | None](), list[Waiter]()

        def done(_: object, error: BaseException | None) -> None:
            with host.lock:
                errors.append(error)
                for waiter in waiters if len(errors) == 1 else ():
                    waiter.wake()

        self._end_call = done
        call_user(host.driver, self._runner, self, partial(self._function, record), done)
        with host.lock:
            if not errors:
                waiters.append(host.driver.waiter())
        for waiter in waiters:
            waiter.wait(None)
        return errors[0]

    def _pause_after(self, error: BaseException, what: str) -> None:
        """Log a failed try, and wait before the next. Each pause is twice as long as the last."""
        with self._host.lock:
            if self.is_stopped:
                return
            self.error, sleeper = error, self._host.driver.waiter()
            self._sleeper = sleeper
            self._host.waits.wake(self)
        _logger.error("%s %s", self._label, what, exc_info=error)
        sleeper.wait(self._pause_s)
        with self._host.lock:
            self._sleeper, self._pause_s = None, min(2 * self._pause_s, _MAX_PAUSE_S)

    def _end_pause(self) -> None:
        if (sleeper := self._sleeper) is not None:
            self._sleeper = None
            sleeper.wake()

    def _give_up(self, error: BaseException) -> None:
        with self._host.lock:
            if not self.is_stopped:
                self._host.driver.run_logging(partial(_logger.error, "%s has stopped: %s", self._label, error))
                self.error = error
                self.stop()
