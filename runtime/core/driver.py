"""All that differs between a live node and a simulated one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...events.log.store import LogStore
from ...transports.address import Site
from ...transports.discovery import Discovery
from ...transports.memory import Memory
from ...transports.plugin import Transport
from ...transports.tiers import TierStore


class DriverCallbacks(Protocol):
    def receive(self, message: bytes) -> None: ...

    def tick(self) -> None:
        """Called at the time last given to `wake_at`, after pending messages were received."""

    def refused(self, to: str, why: str) -> None:
        """That peer or address cannot be talked to."""

    def hung_up(self, peers: list[str]) -> None:
        """Their connections have closed, and could not be made again."""

    def unreached(self, peers: list[tuple[str, float]]) -> None:
        """Another attempt to connect to each has failed. The time is the same for all the failures of one outage."""

    def handshakes_failed(self, connections: int) -> None: ...

    def ran_short(self, why: str) -> None:
        """The process lacks the means to take on more peers."""


class Wakeable(Protocol):
    def wake(self) -> None:
        """At most once, from any thread, with the node's lock held."""


class Waiter(Wakeable, Protocol):
    def wait(self, timeout: float | None) -> bool:
        """False if the time ran out."""
        ...


class AsyncWaiter(Wakeable, Protocol):
    async def wait(self, timeout: float | None) -> bool: ...


class Driver(Protocol):
    incarnation: int
    address: str
    site: Site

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
        """Runs it to its end, even if the task is cancelled."""

    def all_gather(self, group: Any, data: bytes) -> list[bytes]: ...

    def note_poll(self) -> None:
        """A user looked without waiting. Only a simulation cares: there, that can go on for ever."""

    def open_log(self, stream: str, durable: bool) -> LogStore: ...

    def open_discovery(self, url: str | None, lease_s: float) -> Discovery | None: ...

    def load_transport(self, name: str) -> Transport: ...

    def open_tiers(self, pool: Memory, directory: str | None) -> TierStore: ...

    def start(self, callbacks: DriverCallbacks) -> None: ...

    def wake_at(self, time: float) -> None:
        """Replaces the time of the next `tick`."""

    def send(
        self, to: str, message: bytes, identity: int, *, is_heartbeat: bool = False, is_gone: bool = False
    ) -> None:
        """Queues a message. It may wait for `flush_sends`, so that the messages of one step travel together.

        It replaces a message of the same `identity` that still waits from before the last `flush_sends`.
        A heartbeat goes ahead of other messages, and replaces any waiting one of its `identity`.
        `is_gone` says that the peer has left or been retired, so that little is spent on reaching it.
        """

    def flush_sends(self) -> None:
        """Marks the end of a step's messages, and lets them leave."""

    def is_connected(self, peer: str) -> bool:
        """Whether our first connection to it still stands, so that no successor has taken its address."""
        ...

    def forget(self, peer: str) -> None:
        """Gives up the connection to a peer that is gone, and the messages that wait for it."""

    def probe(self, peers: Sequence[str]) -> None:
        """Starts probing these peers, and stops probing all others. Call it only from `tick`."""

    def busy_peers(self) -> list[str]:
        """Returns the probed peers whose process runs while their node does not. Only from `tick`."""
        ...

    def run_log_write(self, job: Callable[[], None]) -> None:
        """Runs log writes later, in order, without the node's lock."""

    def run_subscriber(self, job: Callable[[], None]) -> None:
        """Runs users' subscribers later, in order, without the node's lock."""

    def run_effect_handler(self, job: Callable[[], None]) -> None:
        """Runs a user's effect handler later, beside the others, without the node's lock."""

    def run_in_background(self, job: Callable[[], None]) -> None:
        """Runs a job of the library's own later, without the node's lock. It never queues behind another job."""

    def stop(self, timeout: float = 0) -> None:
        """Sends what is queued, finishes the log writes, and gives subscribers that long. Then it calls nothing."""
