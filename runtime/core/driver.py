"""The interface between a node and the outside world. It covers all that differs between live and simulated nodes."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...events.log.store import LogStore
from ...transports.address import Site
from ...transports.discovery import Discovery
from ...transports.memory import Memory
from ...transports.plugin import Transport
from ...transports.tiers import TierStore
from .user_calls import AsyncRunner

NO_SOCKET = "this node has listen=None, so it cannot talk to other nodes; give it an address to listen on"


class DriverCallbacks(Protocol):
    """The calls that a driver makes into its node."""

    def receive(self, message: bytes, more_follow: bool = False) -> None:
        """Handle a control message that has arrived. With `more_follow`, its records may wait for `end_turn`."""

    def end_turn(self) -> None:
        """Pass the records of the messages that were received with `more_follow` to the log, for one sync."""

    def tick(self) -> None:
        """Do what is due. It is called at the time last given to `wake_at`, after pending messages were received."""

    def refused(self, to: str, why: str) -> None:
        """Note that this node cannot talk to a peer or an address, and why."""

    def connections_lost(self, peers: list[str]) -> None:
        """Note that the connections to these peers have closed, and could not be made again."""

    def connects_failed(self, peers: list[tuple[str, float]]) -> None:
        """Note that another attempt to connect to each peer has failed. Each has the time of its first failure."""

    def handshakes_failed(self, connections: int) -> None:
        """Note that this many incoming connections have failed their handshake."""

    def low_on_descriptors(self, why: str) -> None:
        """Note that the process has too few file descriptors to take on more peers."""


class Wakeable(Protocol):
    """A thread or a task that waits."""

    def wake(self) -> None:
        """End the wait. Call it at most once, from any thread, with the node's lock held."""


class Waiter(Wakeable, Protocol):
    """One wait of a thread."""

    def wait(self, timeout: float | None) -> bool:
        """Block until woken. Return False if the time ran out first."""
        ...


class AsyncWaiter(Wakeable, Protocol):
    """One wait of a task. It is the awaitable form of `Waiter`."""

    async def wait(self, timeout: float | None) -> bool: ...


class Driver(Protocol):
    """A node's clock, network, threads and stores."""

    incarnation: int
    """A number that is higher at each start of a node of this name."""
    address: str
    """It is empty if the node has no socket."""
    site: Site
    is_simulated: bool
    dead: bool
    """Whether a simulated process has been killed."""

    @property
    def flush_s(self) -> float:
        """How long a record may wait in memory, on a node that is not durable."""
        ...

    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...

    def waiter(self) -> Waiter: ...

    async def sleep_async(self, seconds: float) -> None: ...

    def async_waiter(self) -> AsyncWaiter: ...

    async def in_thread(self, call: Callable[[], None]) -> None:
        """Run a blocking call on a thread, and wait for its end even if the task is cancelled."""

    def all_gather(self, group: Any, data: bytes) -> list[bytes]:
        """Exchange `data` among the ranks of a torch process group, and return each rank's bytes."""
        ...

    def note_poll(self) -> None:
        """Note that a user polled without waiting. A simulation needs this, or a polling loop would stop its clock."""

    def watch_blocks(self, describe_held: Callable[[], str | None]) -> None:
        """Note a function that describes the blocks that users have not given back. A simulation checks for leaks."""

    def open_log(self, stream: str, durable: bool) -> LogStore: ...

    def open_discovery(self, url: str | None, lease_s: float) -> Discovery | None: ...

    def load_transport(self, name: str) -> Transport: ...

    def open_tiers(self, pool: Memory, directory: str | None) -> TierStore: ...

    def start(self, callbacks: DriverCallbacks) -> None:
        """Begin to deliver messages and ticks."""

    def wake_at(self, time: float) -> None:
        """Set the time of the next `tick`, in place of any earlier one."""

    def send(
        self, to: str, message: bytes, identity: int, *, is_heartbeat: bool = False, is_gone: bool = False
    ) -> None:
        """Queue a message. It may wait for `flush_sends`, so that the messages of one step travel together.

        Args:
            to: A peer id or an address.
            message: The encoded message.
            identity: Equal for a message and its re-sends. The message replaces one of the same identity that still
                waits from before the last `flush_sends`.
            is_heartbeat: A heartbeat goes ahead of other messages, and replaces any waiting one of its identity.
            is_gone: The peer has left or been retired, so little should be spent on reaching it.
        """

    def flush_sends(self) -> None:
        """Mark the end of a step's messages, and let them leave."""

    def is_connected(self, peer: str) -> bool:
        """Return whether the first connection to the peer still stands. If so, no successor has taken its address."""
        ...

    def forget(self, peer: str) -> None:
        """Give up the connection to a peer that is gone, and the messages that wait for it."""

    def probe(self, peers: Sequence[str]) -> None:
        """Start probing these peers, and stop probing all others. Call it only from `tick`."""

    def busy_peers(self) -> list[str]:
        """Return the probed peers that are alive but blocked, as by the GIL. Call it only from `tick`."""
        ...

    def run_log_write(self, job: Callable[[], None]) -> None:
        """Run a write to the log later, without the node's lock. These jobs run one at a time, in order."""

    def run_logging(self, job: Callable[[], None]) -> None:
        """Write to Python's `logging` later, without the node's lock. These jobs run one at a time, in order."""

    def run_delivery(self, job: Callable[[], None]) -> None:
        """Run a subscriber or a follower later, without the node's lock. It never queues behind another job."""

    def async_runner(self) -> AsyncRunner:
        """Return a runner of users' coroutines. It uses the caller's event loop, if there is one."""
        ...

    def run_effect_handler(self, job: Callable[[], None]) -> None:
        """Run a user's effect handler later, without the node's lock. These jobs run side by side."""

    def run_in_background(self, job: Callable[[], None]) -> None:
        """Run a job of the library's own later, without the node's lock. It never queues behind another job."""

    def stop(self, timeout: float = 0) -> None:
        """Send what is queued, finish the log writes, and give subscribers `timeout` seconds. No callback follows."""
