"""The object that an engine embeds."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from ..events.event import Event
from ..events.peers import check_name, is_peer, rank_name
from ..events.record import Record
from ..fsm.machine import Machine
from ..fsm.peer.liveness import Timeouts
from ..fsm.peer.machine import PEER, DeclaredDead
from ..fsm.room.protocol import Deadlines
from ..fsm.room.sharding import SINGLE_RANK, RankLayout
from ..fsm.room.status import Status
from ..fsm.table import D, Entity
from ..transports.address import Site, make_site
from ..transports.plugin import Transport, check_transport
from .core.driver import Driver
from .core.failure_log import FailureLog
from .core.host import Host
from .core.log_config import LogConfig, dump
from .core.messaging import Switchboard
from .core.names import Finder
from .core.subscription import subscribe
from .handles.closing import AsyncClosable
from .handles.validation import check_aliases, check_int
from .lifetime import Lifetime
from .process import track
from .rooms.agreement import Agreement, AllGather
from .rooms.pool import Pool, Shard
from .rooms.room import Blocks, Pools, Receiver, Room, Sender, Starts
from .rooms.service import Quarantined, RoomDesk
from .user_machines import Handlers, WorkRunner


class Node(AsyncClosable):
    """One process's endpoint: its rooms, its own machines, and its log. Any thread may use it."""

    _desk_type: type[RoomDesk] = RoomDesk
    _is_live = True

    def __init__(
        self,
        name: str,
        *,
        listen: str = "tcp://127.0.0.1:0",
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
        effects: Handlers | None = None,
        timeouts: Timeouts | None = None,
    ) -> None:
        self.name = check_name(name)
        if not isinstance(timeouts, Timeouts | None):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"timeouts must be a Timeouts(...), not {timeouts!r}")
        timeouts = timeouts or Timeouts()
        place = _place_of(rank, world_size, stages, groups)
        self.rank, self.world_size = place.rank, place.world_size
        site = partial(make_site, listen, advertise, data_port, secret, insecure)
        driver = self._make_driver(site, LogConfig(log, log_gb), timeouts)
        with ExitStack() as on_error:
            on_error.callback(driver.stop)
            plugin = driver.load_transport(transport) if isinstance(transport, str) else transport
            check_transport(plugin)
            self._discovery = driver.open_discovery(discovery, timeouts.lease)
            stream = rank_name(name, place.rank, place.world_size)
            self._host = host = Host(stream, driver, machines, durable or standby, timeouts, standby)
            on_error.callback(host.log_writer.log.close)
            finder = Finder(host, self._discovery)
            self._leader = (leader or (discovery and name)) if place.rank else None
            if place.rank:
                finder.check(self._leader, "leader, which every rank but 0 needs unless it has discovery=,")
            self._switchboard = Switchboard(host, finder, place, self._leader, drains=plugin.fences is not True)
            self._desk = self._desk_type(host, place, plugin, self._switchboard)
            WorkRunner(host, effects or {})
            if self._is_live:
                FailureLog(host)
            plugin.start(driver.site, self._desk.dock)
            plugin._is_taken = True  # pyright: ignore[reportPrivateUsage]
            on_error.pop_all()
        self.address = driver.address
        """Where peers reach it, with the port that it got."""
        self.peer = host.peer
        """This incarnation's id. As a `source`, it means this incarnation and no successor."""
        self._lifetime = Lifetime(name, host, self._desk, self._switchboard, self._discovery)
        with host.lock:  # so that nothing is received, and no thread is started twice, before recovery ends
            driver.start(self._switchboard)
            if self._discovery is not None:
                self._discovery.start(finder.names_changed)
            host.on_resume.append(self._lifetime.announce)
            host.on_depose.append(self._lifetime.step_down)
            host.begin()
        if self._is_live:
            track(self, self._lifetime)

    def _make_driver(self, site: Callable[[], Site], log: LogConfig, timeouts: Timeouts) -> Driver:
        from .core.live_driver import LiveDriver  # a simulation does without anyio and ZMQ

        return LiveDriver(site(), log, idle_s=timeouts.retire)

    # Rooms

    def register(self, name: str, layers: Any, *, shard: Shard | None = None) -> Pool:
        """Makes tensors or arrays, with the block on axis 0, a pool. Pools on two nodes meet by name."""
        return self._desk.register(name, layers, shard)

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
        return self._desk.sender(id, pool, attempt, request, deadlines, check_aliases(aliases))

    def receiver(
        self,
        id: int | str,
        pool: Pools,
        blocks: Blocks | None = None,
        *,
        source: str,
        source_group: int | None = None,
        ranks: Iterable[int] | None = None,
        start: Starts = 0,
        partial: bool = False,
        attempt: int = 0,
        request: int | str | None = None,
        aliases: Iterable[int | str] = (),
        deadlines: Deadlines | None = None,
    ) -> Receiver:
        """Opens the receiving side of a room. It does not wait for the sender.

        `blocks` takes the request's blocks from `start` on. Without them, call `receive` later. The room fails if
        the sender has more blocks than that, unless `partial` says that those are not wanted.
        `source` is the sending node's rank 0. `ranks` are those of ours that open this room, unless all do.
        """
        return self._desk.receiver(
            id, pool, blocks, source, start, attempt, request, deadlines, ranks, source_group,
            check_aliases(aliases), partial,
        )  # fmt: skip

    def status(self, id: int | str, attempt: int = 0) -> Status | None:
        """None for a room that was not opened here, or is long closed."""
        self._host.driver.note_poll()
        return self._desk.status(id, attempt)

    def changes(self, timeout: float | None = 0) -> list[Room]:
        """The rooms whose status or releasability changed since the last call, waiting for one if asked."""
        return self._desk.changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Room]:
        return await self._desk.changes.take_async(timeout)

    def agree(self, group: Any = None) -> list[Agreement]:
        """The rooms whose agreed status or releasability changed: the same list on every rank. All must call it.

        `group` is a `torch.distributed` group, by default the whole one, or an all-gather from bytes to a list of them.
        """
        agreements = self._desk.start_agreeing()
        self._host.driver.note_poll()
        agreements.hold_round(self._all_gather(group))
        return agreements.take()

    async def agree_async(self, group: Any = None) -> list[Agreement]:
        """A collective cannot be called off. If this is cancelled, the next call returns its agreements too."""
        agreements = self._desk.start_agreeing()
        await self._host.driver.in_thread(partial(agreements.hold_round, self._all_gather(group)))
        return agreements.take()

    def _all_gather(self, group: Any) -> AllGather:
        if callable(group):
            return cast(AllGather, group)
        if group is None and self.world_size == 1:
            return lambda ballot: [ballot]
        return partial(self._host.driver.all_gather, group)

    def dropped(self) -> dict[str, int]:
        """How many messages, frames and connections were refused, by reason."""
        with self._host.lock:
            return dict(self._switchboard.dropped)

    def quarantined(self) -> list[Quarantined]:
        return self._desk.quarantined()

    def declare_dead(self, peer: str) -> None:
        """Logs your word that the peer's process has exited, which frees what waits for it to drain."""
        if not is_peer(peer):
            raise ValueError(f"{peer!r} is not a peer id; take one from quarantined() or from a Failure")
        with self._host.lock:
            self._host.check_usable()
            self._host.submit(PEER, peer, DeclaredDead())

    # Users' own machines

    def submit(self, machine: Machine[Any], key: str, event: Event) -> Record[Event]:
        """Steps the event and all that follows from it. On a durable node, returns once that is stored."""
        host = self._host
        host.wait_for_log()
        with host.lock:
            host.check_usable()
            now = host.now()
            record = host.engine.submit(machine, key, event, now)
            host.settle(now)
        if host.durable:
            host.wait_stored(record.seq)
        return record

    async def submit_async(self, machine: Machine[Any], key: str, event: Event) -> Record[Event]:
        """The event is stepped even if the task is then cancelled, unless it still waits for a slow log."""
        await self._host.wait_for_log_async()
        with self._host.lock:
            self._host.check_usable()
            record = self._host.submit(machine, key, event)
        await self._host.wait_stored_async(record.seq if self._host.durable else 0)
        return record

    def get(self, machine: Machine[D], key: str) -> Entity[D] | None:
        self._host.driver.note_poll()
        with self._host.lock:
            return self._host.engine.get(machine, key)

    def subscribe(self, fn: Callable[[Record[Event]], object]) -> Callable[[], None]:
        """Calls it with each new record, in order, on another thread. Returns a function that ends this."""
        return subscribe(self._host, fn)

    def dump_log(self, path: str | os.PathLike[str]) -> None:
        """Writes the records that it has in memory, and its state, to a new log. Also after `close()`."""
        dump(self._host, path)

    # In a cluster

    def discovered(self) -> dict[str, str]:
        """The address of each node that discovery lists, by name. During its outage, as they last were."""
        self._host.driver.note_poll()
        return {} if self._discovery is None else self._discovery.addresses()

    def wait_leading(self, timeout: float | None = None) -> None:
        """Until a standby has taken over. Raises `TimeoutError`, or `LogError` if it cannot follow the log."""
        self._check_leading(self._host.waits.until(self._host, self._has_stood_by, timeout), timeout)

    async def wait_leading_async(self, timeout: float | None = None) -> None:
        self._check_leading(await self._host.waits.until_async(self._host, self._has_stood_by, timeout), timeout)

    def wait_deposed(self, timeout: float | None = None) -> bool:
        """Whether another node has taken its log over, waiting for that or for `close`."""
        return self._host.waits.until(self._host, lambda: self._host.deposed, timeout)

    async def wait_deposed_async(self, timeout: float | None = None) -> bool:
        return await self._host.waits.until_async(self._host, lambda: self._host.deposed, timeout)

    def _has_stood_by(self) -> bool:
        return not self._host.is_standby

    def _check_leading(self, leads: bool, timeout: float | None) -> None:
        if not leads and self._host.deposed:
            raise type(self._host.deposed)(*self._host.deposed.args)
        if not leads and self._host.closing:
            self._host.check_open()
        if not leads:
            raise TimeoutError(f"{self.name} is still a standby after {timeout} s")

    # Time, and the end

    def now(self) -> float:
        """In seconds. Use this and `sleep`, and the same loop runs in the simulator."""
        self._host.driver.note_poll()
        return self._host.driver.now()

    def sleep(self, seconds: float) -> None:
        self._host.driver.sleep(seconds)

    async def sleep_async(self, seconds: float) -> None:
        await self._host.driver.sleep_async(seconds)

    async def aclose(self, timeout: float = 5) -> None:
        await self._host.driver.in_thread(partial(self.close, timeout))

    def close(self, timeout: float = 5) -> None:
        """Aborts what is unfinished, waits for its blocks, says goodbye and stops every thread.

        It waits up to `timeout` for the blocks and for subscribers, and as long as it takes for the log. A node that
        is never closed is closed when its process exits, or once it has been dropped and has nothing under way.

        Raises `QuarantineError` if some blocks still lack proof; their pools then stay allocated.
        """
        self._lifetime.close(timeout)

    def __repr__(self) -> str:
        return f"<Node {self.peer}>"


def _place_of(rank: int, world_size: int, stages: int, groups: int) -> RankLayout:
    numbers = {"rank": rank, "world_size": world_size, "stages": stages, "groups": groups}
    place = RankLayout(**{name: check_int(value, name) for name, value in numbers.items()})
    return SINGLE_RANK if place == SINGLE_RANK else place  # a default is left out of every message


def host_of(node: object) -> Host:
    """For what users build on a node."""
    if not isinstance(node, Node):
        raise TypeError(f"node must be a Node, not {node!r}")
    return node._host  # pyright: ignore[reportPrivateUsage]
