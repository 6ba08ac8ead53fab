"""Calls a user's effect handler, subscriber or follower, which may be a plain or an `async` function."""

from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from inspect import isawaitable
from typing import Protocol, cast

from ...events.errors import KvratchetError

Done = Callable[[object, BaseException | None], None]
"""Takes what a call returned, and what it raised. It may be called on any thread."""

current_call = ContextVar[object]("current_call", default=None)
"""The job or the delivery on whose behalf user code runs here. If that code closes the node, it is not waited for."""


class LoopEndedError(KvratchetError):
    """An `async` function did not run to its end, because its event loop ended or cancelled it."""


class AsyncRunner(Protocol):
    """Where users' coroutines run."""

    def run(self, awaitable: Awaitable[object], done: Done) -> None:
        """Start awaiting, and call `done` at the end. Call it without the node's lock."""

    def is_current(self) -> bool:
        """Return whether the caller is on the runner's event loop, which a blocking wait would stop."""
        ...

    def stop(self) -> None:
        """Cancel whatever still runs."""


def discard(awaitable: object) -> None:
    """Close a coroutine that will never be awaited, which spares it Python's warning."""
    if isinstance(awaitable, Coroutine):
        awaitable.close()


class Killable(Protocol):
    dead: bool
    """Whether a simulated process has been killed, which unwinds its code with an exception."""


def call_user(process: Killable, runner: AsyncRunner, owner: object, call: Callable[[], object], done: Done) -> None:
    """Make the call on this thread, and pass its outcome to `done`. If it returns an awaitable, `runner` awaits it."""
    token = current_call.set(owner)
    try:
        result = call()
    except BaseException as error:
        if process.dead:
            raise
        done(None, error)
    else:
        if isawaitable(result):
            runner.run(cast(Awaitable[object], result), done)
        else:
            done(result, None)
    finally:
        current_call.reset(token)
