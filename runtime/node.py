"""The node, which assembles the core and the services into the object that users embed."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, cast

from ..events.peers import check_name, rank_name
from ..fsm.machine import Machine
from ..fsm.peer.liveness import Timeouts
from ..fsm.room.sharding import SINGLE_RANK, RankLayout
from ..transports.address import make_site
from ..transports.plugin import Transport, check_transport
from .core import Host, Messenger, Waiting, awaitable, blocking
from .core.driver import Driver
from .core.failure_log import FailureLog
from .core.followers import Followers
from .core.lifetime import Lifetime
from .core.log_config import LogConfig
from .core.log_lease import LogLease, recover
from .core.names import NameResolver
from .core.process import track
from .core.subscription import Subscriptions
from .handles import AsyncClosable, Handle, check_int, check_sleep
from .node_calls.log import LogCalls
from .node_calls.machines import MachineCalls
from .node_calls.rooms import RoomCalls
from .options import NodeOptions, WorkHandlers
from .rooms.service import RoomService
from .services import SERVICES

_parts = ContextVar[tuple[Driver | None, Iterable[Any]]]("parts", default=(None, ()))
"""What `make_node` hands to the constructor of `Node`, whose signature is public."""


class Node(RoomCalls, MachineCalls, LogCalls, Handle[Host], AsyncClosable):
    """One process's endpoint in a cluster. It has the process's rooms, machines and log. Any thread may use it.

    Close it when you are done, or use it in a `with` block. A forked child cannot use its parent's nodes.

    Args:
        name: Up to 128 letters, digits, `.`, `_` or `-`. The ranks of one engine share a name. The node finds its
            entities in the log under this name, so keep it across restarts.
        listen: Where to listen, as `tcp://HOST:PORT`. The host is an IPv4 address, an IPv6 address in brackets, a name
            or a wildcard. Port 0 takes a free port. With None the node opens no socket, and runs only your own
            machines.
        advertise: The address that peers connect to, by default the one that it listens on. A wildcard in `listen`
            needs it. Port 0 stands for the port that it listens on. It cannot be a wildcard, and it can be loopback
            only if `listen` is.
        data_port: The port for blocks over TCP, or 0 for a free one. Peers connect to it at the advertised host, so
            behind NAT, forward it under the same number.
        secret: Text or bytes that every node of the cluster has, by default `KVRATCHET_SECRET` from the environment.
            Any address but loopback needs one.
        insecure: Allows an address other than loopback without a secret, and a transport without authentication.
        rank: This process's number among the engine's ranks. Ranks are numbered by data-parallel group, then by
            pipeline stage, then by tensor rank.
        world_size: The number of the engine's ranks, up to 4,096.
        leader: The address of rank 0. Every other rank needs it, unless it has `discovery`. Rank 0 ignores it.
        stages: The number of pipeline stages.
        groups: The number of data-parallel groups. One group serves a room.
        discovery: The URL of an etcd. With it, a node's name can stand wherever its address would.
        transport: What moves blocks: `"tcp"`, `"rdma"`, `"nixl"`, `"mooncake"`, the name of an installed plugin, or a
            `Transport` that no other node uses.
        log: The path of a SQLite file, or a `postgresql://` URL, to which every record is written. A node that reopens
            its log resumes from it. Without one, the records go to a new file in `KVRATCHET_LOG_DIR` if that is set,
            and otherwise the newest 4 MiB stay in memory.
        log_gb: The log keeps at least this many gigabytes of the node's records and snapshots, from 0.0001 to
            `math.inf`.
        durable: Whether each step is synced to the log before `submit` returns and before its effects run. Otherwise
            the log is written about 50 ms behind. A durable node needs `log`.
        standby: Whether to follow another node of this name in a shared log, and take over when that one's lease runs
            out. A standby is durable, and its `log` must be a `postgresql://` URL. See `wait_leading`.
        machines: Your own machines.
        effects: The handler for each subclass of `Work` that your machines emit. The event that it returns is
            submitted to the entity. A plain handler runs on one of 32 threads. An `async` one runs on the asyncio or
            trio loop in which the node is made, or if there is none, on an asyncio loop of the node's own.
        rebuild: Those of `machines` whose entities are to be computed afresh, by applying their stored events with
            today's code. The result replaces the stored entities. The log must still have its first record.
        timeouts: Overrides the default `Timeouts`.

    Raises:
        LogError: The log cannot be opened or does not fit `machines`, or a running node of this name writes to it.
        OSError: It cannot listen at that address.
        UnavailableError: The transport cannot work on this host.
        ValueError: A setting is invalid, such as an address other than loopback with neither a secret nor `insecure`.
    """

    def __init__(
        self,
        name: str,
        *,
        listen: str | None = "tcp://127.0.0.1:0",
        advertise: str | None = None,
        data_port: int = 0,
        secret: str | bytes | None = None,
        insecure: bool = False,
        rank: int = 0,
        world_size: int = 1,
        leader: str | None = None,
        stages: int = 1,
        groups: int = 1,
        discovery: str | None = None,
        transport: str | Transport = "tcp",
        log: str | os.PathLike[str] | None = None,
        log_gb: float = 1,
        durable: bool = False,
        standby: bool = False,
        machines: Iterable[Machine[Any]] = (),
        effects: WorkHandlers | None = None,
        rebuild: Iterable[Machine[Any]] = (),
        timeouts: Timeouts | None = None,
    ) -> None:
        name = check_name(name)
        self.name = name
        """The name that it was given."""
        if not isinstance(timeouts, Timeouts | None):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"timeouts must be a Timeouts(...), not {timeouts!r}")
        timeouts, layout = timeouts or Timeouts(), _layout_of(rank, world_size, stages, groups)
        self.rank = layout.rank
        """This process's number among the engine's ranks."""
        self.world_size = layout.world_size
        """The number of the engine's ranks."""
        driver, more_services = _parts.get()
        _parts.set((None, ()))  # A task that this node starts inherits the context, and may make a node of its own.
        services = (*SERVICES, *more_services)
        machines = (*(machine for service in services for machine in service.machines), *machines)
        if listen is None and (advertise or data_port or discovery or world_size > 1 or transport != "tcp"):
            raise ValueError("a node with listen=None takes no advertise, data_port, discovery, transport or ranks")
        if driver is None and listen is None:
            from .core.local_driver import LocalDriver

            driver = LocalDriver(LogConfig(log, log_gb))
        elif driver is None:
            from .core.live_driver import LiveDriver  # A simulation does without anyio and ZMQ.

            config = LogConfig(log, log_gb)
            driver = LiveDriver(
                make_site(cast(str, listen), advertise, data_port, secret, insecure), config, timeouts.retire
            )
        with ExitStack() as on_error:
            on_error.callback(driver.stop)
            plugin = driver.load_transport(transport) if isinstance(transport, str) else transport
            check_transport(plugin)
            directory = driver.open_discovery(discovery, timeouts.lease)
            stream = rank_name(name, layout.rank, layout.world_size)
            host = Host(stream, driver, machines, timeouts, durable=durable or standby, standby=standby)
            on_error.callback(host.log_writer.log.close)
            recover(host, tuple(rebuild))
            host.add_service(Subscriptions(host))
            host.add_service(Followers(host))
            host.add_service(names := NameResolver(host, directory, None if layout.rank else name))
            host.add_service(Messenger(host, names))
            leader = (leader or (discovery and name)) if layout.rank else None
            if layout.rank:
                names.check_target(leader, "leader, which every rank but 0 needs unless it has discovery=,")
            failure_log = None if driver.is_simulated else FailureLog(host)
            options = NodeOptions(layout, leader, plugin, effects or {}, failure_log)
            for service in services:
                host.add_service(service(host, options))
            self._rooms = host.service(RoomService)
            if driver.address:
                plugin.start(driver.site, self._rooms.adapter)
                plugin.is_taken = True
            on_error.pop_all()
        self.address = driver.address
        """The address at which peers reach it, with the port that it got. It is empty with `listen=None`."""
        self.peer = host.peer
        """The id of this incarnation of the node. As a room's `source`, it means this incarnation and no later one."""
        self._impl = self._host = host
        self._lifetime = Lifetime(name, host)
        with host.lock:  # Nothing may be received until the node has resumed from its log.
            host.service(Messenger).listen()
            if directory is not None:
                directory.start(names.names_changed)
            if standby:
                host.schedule_on_log_thread(host.service(LogLease).poll_as_standby, 0)
            else:
                host.activate()
        if not driver.is_simulated:
            track(self, self._lifetime)

    # In a cluster

    def dropped(self) -> dict[str, int]:
        """Return how many messages, frames and connections the node has refused, by reason."""
        with self._host.lock:
            return dict(self._host.service(Messenger).connection_log.dropped)

    def discovered(self) -> dict[str, str]:
        """Return the address of each node that discovery lists, by name. While etcd is down, it is the last list."""
        self._host.driver.note_poll()
        discovery = self._host.service(NameResolver).discovery
        return {} if discovery is None else discovery.addresses()

    @blocking
    def wait_leading(self, timeout: float | None = None) -> Waiting[None]:
        """Wait until this standby has taken over. On a node that is not a standby, return at once.

        Until then, you can read the leader's entities with `get`, and calls that start work raise `RuntimeError`.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out. The node goes on standing by.
            LogError: The node is deposed, because its machines do not fit the log or it cannot follow the log.
            RuntimeError: The node was closed while it was still a standby.
        """
        host = self._host
        if (yield host.until(host, lambda: not host.is_standby, timeout)):
            return
        if host.deposed:
            raise type(host.deposed)(*host.deposed.args)
        if host.is_closing:
            host.check_open()
        raise TimeoutError(f"{self.name} is still a standby after {timeout} s")

    wait_leading_async = awaitable(wait_leading)
    """The awaitable twin of `wait_leading`."""

    @blocking
    def wait_deposed(self, timeout: float | None = None) -> Waiting[bool]:
        """Wait until another node has taken over this one's log, and return True.

        A durable node then stops: the requests that were submitted on it fail, and its calls raise `RuntimeError`.
        Close it and make a new one. Making a node raises `LogError` for as long as the database is down.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Returns:
            False if the time ran out or the node was closed first.
        """
        return (yield self._host.until(self._host, lambda: self._host.deposed, timeout))

    wait_deposed_async = awaitable(wait_deposed)
    """The awaitable twin of `wait_deposed`."""

    # Time

    def now(self) -> float:
        """Return the node's time in seconds. A loop that uses this and `sleep` also runs in the simulator."""
        self._host.driver.note_poll()
        return self._host.driver.now()

    def sleep(self, seconds: float) -> None:
        """Sleep for that many `seconds`, which are virtual in the simulator."""
        self._host.driver.sleep(check_sleep(seconds))

    async def sleep_async(self, seconds: float) -> None:
        """The awaitable twin of `sleep`."""
        await self._host.driver.sleep_async(check_sleep(seconds))

    def close(self, timeout: float | None = 5) -> None:
        """Finish your machines' work, abort unfinished rooms and wait for their blocks, and stop every thread.

        A node that you do not close is closed when its process exits, or once it has been dropped and is idle.

        Args:
            timeout: The seconds to wait for your machines' work and for followers. Blocks and subscribers then get the
                same time again, and the log gets as long as it needs. Unfinished work that a restart will not repeat
                is logged as an error.

        Raises:
            QuarantineError: A peer may still write to some blocks. Their pools stay allocated.
            LogError: The log would not take the last records.
        """
        self._lifetime.close(timeout)

    def __repr__(self) -> str:
        return f"<Node {self.peer}>"


def make_node(name: str, *, driver: Driver | None = None, services: Iterable[Any] = (), **options: Any) -> Node:
    """Make a node from other parts than the usual ones, as the simulator does.

    Args:
        driver: The driver, in place of a live one.
        services: More classes of `Service`, to follow those in `SERVICES`.
        options: The arguments of `Node`.
    """
    token = _parts.set((driver, services))
    try:
        return Node(name, **options)
    finally:
        _parts.reset(token)


def _layout_of(rank: int, world_size: int, stages: int, groups: int) -> RankLayout:
    numbers = {"rank": rank, "world_size": world_size, "stages": stages, "groups": groups}
    layout = RankLayout(**{name: check_int(value, name) for name, value in numbers.items()})
    return SINGLE_RANK if layout == SINGLE_RANK else layout  # Messages omit a field that is this very object.
