"""`Follower`, the handle of a function that gets every record of a node's log."""

from ..events import LogError
from .core import Host, Waiting, awaitable, blocking
from .core.followers import Followers, LogFollower
from .core.waits import run_blocking
from .handles import AsyncClosable


class Follower(AsyncClosable):
    """The handle that `Node.follow` returns. Use it to wait for the follower's function, or to stop it."""

    def __init__(self, host: Host, follower: LogFollower) -> None:
        self._host = host
        self._follower = follower

    @property
    def position(self) -> int:
        """The `seq` of the last record that the function has finished, or 0."""
        self._host.driver.note_poll()
        return self._follower.position or 0

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[None]:
        """Wait until the function has had every record that the node has made so far.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out. If the function keeps raising, its exception is the cause.
            LogError: The follower has stopped for good. Records that it had not read were dropped or are damaged, or an
                event no longer fits its class.
            RuntimeError: The follower or its node was closed first, or its event loop has ended.
        """
        follower = self._follower
        if (yield from self._host.service(Followers).catch_up(follower, timeout)):
            return
        error = follower.error
        if follower.is_stopped and isinstance(error, LogError):
            raise LogError(f"follower {follower.name} has stopped: {error}")
        if follower.is_stopped or not self._host.is_running():
            raise RuntimeError(f"follower {follower.name} has stopped at record {self.position}") from error
        raise TimeoutError(f"follower {follower.name} is at record {self.position} after {timeout} s") from error

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    def close(self, timeout: float | None = 5) -> None:
        """Stop calling the function. The position stays in the log, so `Node.follow` can go on from it.

        Args:
            timeout: The seconds to wait for a call that is under way.
        """
        run_blocking(self._host.service(Followers).close_follower(self._follower, timeout))

    def __repr__(self) -> str:
        return f"<Follower {self._follower.name}>"
