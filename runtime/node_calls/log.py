"""The methods of `Node` for reading its records."""

import os
from collections.abc import Callable

from ...events import Event, Record
from ..core import Host, Waiting, awaitable, blocking
from ..core.followers import Followers
from ..core.log_config import dump
from ..core.subscription import Subscriptions
from ..follower import Follower


class LogCalls:
    """A base class of `Node`."""

    _host: Host

    def follow(self, name: str, fn: Callable[[Record[Event]], object], *, keep_gb: float = 10) -> Follower:
        """Call `fn` with every stored record, in order and at least once, on another thread.

        The log keeps the follower's position, so it goes on from there after a restart. The position is stored
        every 0.2 s, so a kill repeats some records. A new follower starts at the oldest record that the log has. If
        `fn` raises, the error is logged, and it gets the same record again after a pause of up to 8 s.

        A record does not have the entity's data. `fn` may call `get`, which returns the entity as it is now. That may
        be many events later than the record, or None if its tombstone is gone.

        Args:
            name: The name under which the position is stored: up to 128 letters, digits, `.`, `_` or `-`.
            fn: A function that takes a `Record`. An `async` one runs on the caller's event loop, or if there is none,
                on an asyncio loop of its own.
            keep_gb: How many gigabytes the log may keep beyond `log_gb` for this follower, even while it is not
                running. A log in memory keeps 256 MiB at most. A follower that falls further behind stops, logs an
                error, and raises it from `Follower.wait`.

        Raises:
            ValueError: A follower of this name is running.
            RuntimeError: The node is closed, or is a standby.
        """
        return Follower(self._host, self._host.service(Followers).add(name, fn, keep_gb))

    @blocking
    def remove_follower(self, name: str, timeout: float | None = 5) -> Waiting[bool]:
        """Stop the follower of this `name` and delete its position, so that the log keeps nothing more for it.

        Args:
            timeout: The seconds to wait for a call of its function that is under way.

        Returns:
            Whether there was such a follower.
        """
        return (yield from self._host.service(Followers).remove(name, timeout))

    remove_follower_async = awaitable(remove_follower)
    """The awaitable twin of `remove_follower`."""

    def subscribe(self, fn: Callable[[Record[Event]], object]) -> Callable[[], None]:
        """Call `fn` with each new record, in order, on another thread. Unlike `follow`, this stores no position.

        `fn` may be `async`. If it raises, the error is logged, and it gets the same record again after a pause. A
        subscription that falls 256 MiB of records behind ends, and logs an error.

        Returns:
            A function that ends the subscription.
        """
        return self._host.service(Subscriptions).add(fn)

    def dump_log(self, path: str | os.PathLike[str]) -> None:
        """Write the node's state, and the records that it has in memory, to a new log. It also works after `close`.

        Use it on a node that has no log, or whose log cannot be written.

        Args:
            path: A file that does not exist yet, or a `postgresql://` URL.

        Raises:
            LogError: The file exists, or the node's records are in a working log and not in memory.
        """
        dump(self._host, path)
