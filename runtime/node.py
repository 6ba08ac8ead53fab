"""The node, which assembles the core and the services into the object that users embed."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, cast

from ..events import Event, Record
from ..events.peers import check_name, is_peer, rank_name
from ..fsm.machine import Machine
from ..fsm.peer.liveness import Timeouts
from ..fsm.peer.machine import PEER, DeclaredDead
from ..fsm.room.protocol import Deadlines
from ..fsm.room.sharding import SINGLE_RANK, RankLayout
from ..fsm.room.status import Status
from ..fsm.table import D, Entity
from ..transports.address import make_site
from ..transports.plugin import Transport, check_transport
from .core import Host, Messenger, Waiting, awaitable, blocking
from .core.driver import Driver
from .core.failure_log import FailureLog
from .core.followers import Followers
from .core.lifetime import Lifetime
from .core.log_config import LogConfig, dump
from .core.log_lease import LogLease, recover
from .core.names import NameResolver
from .core.process import track
from .core.subscription import Subscriptions
from .entity_wait import EntityWaits, check_state
from .follower import Follower
from .handles import AsyncClosable, Handle, check_aliases, check_int, check_listens
from .options import NodeOptions, WorkHandlers
from .rooms.agreement import Agreement, AllGather
from .rooms.block_args import Blocks, Starts
from .rooms.pool import Pool
from .rooms.pool_registry import Pools
from .rooms.room import Receiver, Room, Sender
from .rooms.service import Quarantined, RoomService
from .rooms.shard import Shard
from .services import SERVICES


class Node(Handle[Host], AsyncClosable):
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
        _driver: Driver | None = None,  # The simulator passes its own.
        _services: Iterable[Any] = (),  # More classes of `Service`, to follow those in `SERVICES`.
    ) -> None:
        self.name = check_name(name)
        """The name that it was given."""
        if not isinstance(timeouts, Timeouts | None):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"timeouts must be a Timeouts(...), not {timeouts!r}")
        timeouts, layout = timeouts or Timeouts(), _layout_of(rank, world_size, stages, groups)
        self.rank = layout.rank
        """This process's number among the engine's ranks."""
        self.world_size = layout.world_size
        """The number of the engine's ranks."""
        services = (*SERVICES, *_services)
        machines = (*(machine for service in services for machine in service.machines), *machines)
        if listen is None and (advertise or data_port or discovery or world_size > 1 or transport != "tcp"):
            raise ValueError("a node with listen=None takes no advertise, data_port, discovery, transport or ranks")
        if (driver := _driver) is None and listen is None:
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
            options = NodeOptions(layout, leader, plugin, effects or {}, None if _driver else FailureLog(host))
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
        if _driver is None:
            track(self, self._lifetime)

    # Rooms

    def register(self, name: str, layers: Any, *, shard: Shard | None = None, block_axes: int = 1) -> Pool:
        """Make a pool of your tensors, so that rooms can use their blocks. Nothing is copied.

        The tensors are torch tensors of any dtype, on the CPU or on one CUDA device, or NumPy arrays. All have the same
        shape and dtype, with the block on axis 0. They may be strided views, if the last axis of a block is contiguous.
        The tensors must stay at their addresses, so if you call `share_memory_()`, do so before you register them.

        Args:
            name: Names the pool. The two sides of a room must use pools of the same name.
            layers: One tensor, or a list or a tuple with one for each layer. If a layer's parts lie apart, give a list
                with a tuple such as `(k, v)` for each layer. `tuple(t)` makes such a tuple from a tensor `t` of shape
                `[2, blocks, ...]`. A pipeline stage that has none of the pool's layers gives an empty list.
            shard: Which part of the whole model's cache this rank holds.
            block_axes: With 2, the first two axes count the blocks, and a `Shard` takes them for one axis. That
                lets two engines whose pages differ in size exchange equal parts of pages.

        Returns:
            The pool.

        Raises:
            ValueError: The node already has a pool of that name, the tensors do not meet the rules above, or `shard`
                does not fit them.
            UnavailableError: The transport cannot use these tensors.
            RuntimeError: The node is closed, or is a standby.
        """
        check_listens(self._host)
        return self._rooms.pools.register(name, layers, shard, block_axes)

    def sender(
        self,
        id: int | str,
        pool: Pools,
        *,
        attempt: int = 0,
        request: int | str | None = None,
        aliases: Iterable[int | str] = (),
        deadlines: Deadlines | None = None,
    ) -> Sender:
        """Open the sending side of a room. This does not wait for the receiver, and either side may open first.

        Args:
            id: Names the room, in up to 1,024 characters. The receiver must use the same. It is compared as text.
            pool: A pool from `register`, or a list of several.
            attempt: Raise it to try a transfer again under the same id.
            request: A label by which `kvratchet story` finds the room. If both sides give one, the two must match.
            aliases: Up to 64 more ids by which `kvratchet story` finds this side.
            deadlines: Overrides the default `Deadlines`.

        Returns:
            The handle. Reuse the blocks that you send only once it is `releasable`.

        Raises:
            RoomExistsError: This id and attempt is open, or ended recently.
            ValueError: The pool is closed, or belongs to another node.
            LogError: The log cannot be written.
            RuntimeError: The node is closed, or is a standby.
        """
        return self._rooms.sender(id, pool, attempt, request, deadlines, check_aliases(aliases))

    def receiver(
        self,
        id: int | str,
        pool: Pools,
        blocks: Blocks | None = None,
        *,
        source: str,
        source_group: int | Literal["by_id"] | None = None,
        ranks: Iterable[int] | None = None,
        start: Starts = 0,
        partial: bool = False,
        attempt: int = 0,
        request: int | str | None = None,
        aliases: Iterable[int | str] = (),
        deadlines: Deadlines | None = None,
    ) -> Receiver:
        """Open the receiving side of a room. This does not wait for the sender.

        `id`, `pool`, `attempt`, `request`, `aliases` and `deadlines` are as for `sender`, and so are the errors.

        Args:
            blocks: The blocks to write to, one for each of the request's blocks from `start` on. Give block numbers, a
                list of ranges of them, or for several pools a dict from pool to blocks. Without them, call
                `Receiver.receive` once you have some.
            source: The address of the sending node's rank 0, or its name if this node has discovery. Give its `peer`
                to mean only that incarnation.
            source_group: Which of the sender's data-parallel groups has the room. It is required if there are several.
                `"by_id"` means the room's id, an integer, modulo the number of those groups.
            ranks: The ranks of this group that open the room, by default all. Each of them passes the same list.
            start: How many of the request's leading blocks this side already has. For several pools, give a dict.
            partial: Pass True if you do not want the sender's last blocks. Otherwise the room fails with
                `too_many_blocks` when the sender has more than you have named.

        Returns:
            The handle. Reuse its blocks only once it is `releasable`, even if it has failed.

        Raises:
            ValueError: A block is named twice, is outside the pool, is not allocated, or is in another room that is
                not releasable. Or `start` or `partial` is given without `blocks`; pass them to `Receiver.receive`.
        """
        return self._rooms.receiver(
            id, pool, blocks, source, start, attempt, request, deadlines, ranks, source_group,
            check_aliases(aliases), partial,
        )  # fmt: skip

    def status(self, id: int | str, attempt: int = 0) -> Status | None:
        """Return the status of the room with this `id` and `attempt`, or None if this node does not know it.

        The node does not know a room that was not opened on it, or that ended long ago.
        """
        self._host.driver.note_poll()
        return self._rooms.status(id, attempt)

    def changes(self, timeout: float | None = 0) -> list[Room]:
        """Return the rooms whose status or releasability has changed since the last call.

        Args:
            timeout: The seconds to wait if there is none yet, or None for no limit.

        Raises:
            RuntimeError: The node has closed, and no change is left to report.
        """
        return self._rooms.table.changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Room]:
        """The awaitable twin of `changes`."""
        return await self._rooms.table.changes.take_async(timeout)

    def agree(self, group: Any = None) -> list[Agreement]:
        """Agree with the other ranks on the state of each room. Every rank must call this in each step of the engine.

        It covers the rooms that are open at the first call, and all later ones. It waits for the other ranks as long as
        the group does, and raises what the group raises.

        Args:
            group: A gloo group of `torch.distributed`, by default the whole one. It may hold only one stage's ranks.
                It may span several data-parallel groups, each of which then agrees separately. It may also be a
                function that takes this rank's bytes and returns a list of every rank's.

        Returns:
            One agreement for each room whose agreed status or releasability has changed, ordered by id as text. Every
            rank gets the same list.

        Raises:
            RuntimeError: Another call is under way on this node, or the node is closed.
            ValueError: The group lacks this rank, or has several nodes with the same name and rank.
        """
        agreement = self._rooms.agreement()
        self._host.driver.note_poll()
        agreement.run_round(self._all_gather(group))
        return agreement.take()

    async def agree_async(self, group: Any = None) -> list[Agreement]:
        """The awaitable twin of `agree`.

        A collective cannot be called off, so it runs to its end on a thread. If this call is cancelled, the next one
        also returns its agreements.
        """
        agreement = self._rooms.agreement()
        await self._host.driver.in_thread(partial(agreement.run_round, self._all_gather(group)))
        return agreement.take()

    def _all_gather(self, group: Any) -> AllGather:
        if callable(group):
            return cast(AllGather, group)
        if group is None and self.world_size == 1:
            return lambda report: [report]
        return partial(self._host.driver.all_gather, group)

    def dropped(self) -> dict[str, int]:
        """Return how many messages, frames and connections the node has refused, by reason."""
        with self._host.lock:
            return dict(self._host.service(Messenger).connection_log.dropped)

    def quarantined(self) -> list[Quarantined]:
        """Return the failed rooms whose blocks are in quarantine, once for each pool. See `Timeouts.drain`."""
        return self._rooms.quarantined()

    def declare_dead(self, peer: str) -> None:
        """Declare that a peer's process has exited, which frees the blocks that it might still have written to.

        The library cannot check this. If the process is alive, it may corrupt those blocks.

        Args:
            peer: A peer id, from the `writers` of `quarantined` or from a `Failure`.
        """
        if not is_peer(peer):
            raise ValueError(f"{peer!r} is not a peer id; take one from quarantined() or from a Failure")
        self._host.submit_new_work(PEER, peer, DeclaredDead())

    # Users' own machines

    def submit(self, machine: Machine[Any], key: str, event: Event, *, expect: int | None = None) -> Record[Event]:
        """Give an event to an entity, and step all the events that follow from it.

        On a durable node, this returns once they are stored. If the log is far behind, it first waits up to 5 s.

        Args:
            machine: One of the node's `machines`.
            key: The entity's key. An event with an edge from `NEW` creates the entity.
            event: An event that the machine has a row for.
            expect: The `version` that the entity must have, or 0 if there must be no entity yet.

        Returns:
            The event's record. Its `verdict` and `reason` say whether the event was applied.

        Raises:
            ConflictError: The entity's version is not `expect`. Nothing is recorded.
            ValueError: The node does not have the machine, the machine has no row for the event, or the event could not
                be read back from a log.
            LogError: The log cannot be written. If a durable node finds that out while it stores this event, the event
                has been applied, and is stored once the log recovers.
            RuntimeError: The node is closed, or is a standby.
        """
        host = self._host
        if not host.log_writer.is_keeping_up():
            host.wait_for_log()
        record = host.submit_new_work(machine, key, event, expect)
        if host.durable:
            host.wait_stored(record.seq)
        return record

    async def submit_async(
        self, machine: Machine[Any], key: str, event: Event, *, expect: int | None = None
    ) -> Record[Event]:
        """The awaitable twin of `submit`. Cancelling it withdraws the event only if that is not yet submitted."""
        host = self._host
        if not host.log_writer.is_keeping_up():
            await host.wait_for_log_async()
        record = host.submit_new_work(machine, key, event, expect)
        await host.wait_stored_async(record.seq if host.durable else 0)
        return record

    def get(self, machine: Machine[D], key: str) -> Entity[D] | None:
        """Return the entity of that `machine` with that `key`, or None if there is none or its tombstone is gone."""
        self._host.driver.note_poll()
        with self._host.lock:
            return self._host.engine.get(machine, key)

    def entities(self, machine: Machine[D], *, state: str | None = None) -> list[Entity[D]]:
        """Return the entities of a `machine`, with the finished ones that are still kept as tombstones.

        With `state`, return only those in that state or in one nested in it. After the first such call, entities in
        other states do not slow it down.

        Raises:
            ValueError: The node does not have the machine, or the machine does not have the state.
        """
        self._host.driver.note_poll()
        store = self._host.engine.store(machine)
        check_state(store.machine, state)
        with self._host.lock:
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
            yield from host.until_stored(host.engine.completed_seq)
        return entity

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    def follow(self, name: str, fn: Callable[[Record[Event]], object], *, keep_gb: float = 10) -> Follower:
        """Call `fn` with every stored record, in order and at least once, on another thread.

        The log keeps the follower's position, so it goes on from there after a restart. The position is stored
        every 0.2 s, so a kill repeats some records. A new follower starts at the oldest record that the log has. If
        `fn` raises, the error is logged, and it gets the same record again after a pause of up to 8 s.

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

    # In a cluster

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
        self._host.driver.sleep(seconds)

    async def sleep_async(self, seconds: float) -> None:
        """The awaitable twin of `sleep`."""
        await self._host.driver.sleep_async(seconds)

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


def _layout_of(rank: int, world_size: int, stages: int, groups: int) -> RankLayout:
    numbers = {"rank": rank, "world_size": world_size, "stages": stages, "groups": groups}
    layout = RankLayout(**{name: check_int(value, name) for name, value in numbers.items()})
    return SINGLE_RANK if layout == SINGLE_RANK else layout  # Messages omit a field that is this very object.
