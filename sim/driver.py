"""The simulated driver, and the node that runs on it."""

# pyright: reportPrivateUsage=false

import math
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import asdict

from ..events.log.store import LogStore
from ..events.peers import address_of, node_name_of, peer_id
from ..fsm.peer.liveness import Timeouts
from ..fsm.room.sharding import RankLayout
from ..runtime.core.driver import Driver, DriverCallbacks
from ..runtime.core.log_config import LogConfig
from ..runtime.node import Node
from ..runtime.rooms.service import RoomDesk
from ..transports.address import Site, split_address
from ..transports.memory import Memory
from ..transports.plugin import Transport
from .audit.audited_rooms import AuditedReceiver, AuditedSender
from .data_plane import SimTransport
from .discovery import SimDiscovery
from .loop_rules import without_real_sleeps
from .scheduler import Process, VirtualWaiter
from .shared_log import SharedLog
from .tiers import SimTiers

if TYPE_CHECKING:
    from .world import World

_SYNC_S = 0.0005
_TIMER_RANK = 1
_NO_ASYNC = "a simulated node has no awaitable calls; use their blocking twins, which wait in virtual time"


class SimDriver(Process):
    def __init__(
        self, world: "World", name: str, stream: str, incarnation: int, address: str, place: RankLayout, skew_s: float
    ) -> None:
        super().__init__(name)
        self.stream = stream
        """What its node is called. That differs from `name` only for a standby."""
        self.world = world
        self.incarnation = incarnation
        self.address = address
        self.site = Site(*split_address(address))
        self.place = place
        self.tiers: list[SimTiers] = []
        self._scheduler = world._scheduler
        self._greeted_by: dict[str, SimDriver] = {}
        """The probed peers whose process answered."""
        self._skew_s = skew_s
        self._tick_at = math.inf
        self._ticked_at = -math.inf
        self._storing: dict[Callable[[], None], None] = {}

    @property
    def flush_s(self) -> float:
        """Large batches are quicker, but a node has to meet a failing disk as soon as a live one would."""
        return 0.05 if self.world._disks.of(self.name).failures else 30.0

    def now(self) -> float:
        self._scheduler.check_thread()
        now = self._scheduler.now + self._skew_s
        # Rounding in the skew must not make a timer look early, or it would be set again for ever.
        return now if now > self._ticked_at else self._ticked_at

    def working_time(self) -> float:
        """A clock for its loops that stops while they are paused or hung."""
        return self._scheduler.now - self.still_s

    def sleep(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError("sleep length must be non-negative")
        self.waiter().wait(max(seconds, 1e-6))  # as on a real clock, even sleep(0) lets time pass

    def waiter(self) -> VirtualWaiter:
        self._scheduler.check_thread()
        return VirtualWaiter(self._scheduler, self.world._run_until)

    async def sleep_async(self, seconds: float) -> None:
        raise TypeError(_NO_ASYNC)

    def async_waiter(self) -> NoReturn:
        raise TypeError(_NO_ASYNC)

    async def in_thread(self, call: Callable[[], object]) -> NoReturn:
        raise TypeError(_NO_ASYNC)

    def all_gather(self, group: Any, data: bytes) -> list[bytes]:
        return self.world._collectives.all_gather(self, data)

    def note_poll(self) -> None:
        self._scheduler.count_poll()

    def open_log(self, stream: str, durable: bool) -> LogStore:
        world, own = self.world, self.world._disks.of(self.name)
        if stream == self.name:
            return own
        return SharedLog(
            world._disks.of(stream), world._leases[stream], self.name, own, world._network, self._scheduler
        )

    def open_discovery(self, url: str | None, lease_s: float) -> SimDiscovery:
        return SimDiscovery(self.world._registry, self)

    def load_transport(self, name: str) -> Transport:
        return SimTransport(self.world._wire, self)

    def open_tiers(self, pool: Memory, directory: str | None) -> SimTiers:
        self.tiers.append(SimTiers(self, pool, directory))
        return self.tiers[-1]

    def start(self, driven: DriverCallbacks) -> None:
        self.receive = driven.receive
        self._driven = driven
        self.world._network.listening[self.address] = self

    def wake_at(self, time: float) -> None:
        self._tick_at = time
        if time < math.inf:
            self._scheduler.at(time - self._skew_s, self, self._tick, time, _TIMER_RANK)

    def send(
        self, to: str, message: bytes, identity: int, *, is_heartbeat: bool = False, is_gone: bool = False
    ) -> None:
        if self.running:
            self.world._network.send(self.name, to, message)
        else:  # the test itself called a frozen node
            self._scheduler.at(self._scheduler.now, self, lambda _: self.send(to, message, identity))

    def flush_sends(self) -> None:
        pass

    def is_connected(self, peer: str) -> bool:
        there = self.world._network.listening.get(address_of(peer))
        return there is not None and peer == peer_id(there.stream, there.incarnation, there.address)

    def forget(self, peer: str) -> None:
        pass

    def probe(self, peers: Sequence[str]) -> None:
        network = self.world._network
        self._greeted_by = {
            peer: there
            for peer in peers
            if (there := network.listening.get(address_of(peer))) is not None
            and not self.world._injector.is_stopped(there.name)
            and not (network.is_cut(self.name, there.name) or network.is_cut(there.name, self.name))
            and not there.running
        }

    def busy_peers(self) -> list[str]:
        return [peer for peer, there in self._greeted_by.items() if not there.running]

    def run_log_write(self, job: Callable[[], None]) -> None:
        if not self._storing:
            self._scheduler.at(self._scheduler.now + _SYNC_S, self, self._store)
        self._storing[job] = None

    def run_subscriber(self, job: Callable[[], None]) -> None:
        self._scheduler.at(self._scheduler.now, self, lambda _: job())

    def run_effect_handler(self, job: Callable[[], None]) -> None:
        if not self.dead:
            self._scheduler.spawn(self, job)

    run_in_background = run_effect_handler

    def stop(self, timeout: float = 0) -> None:
        if not self.dead:
            self._store(None)
            self.unplug()

    def unplug(self) -> None:
        if self.world._network.listening.get(self.address) is self:
            del self.world._network.listening[self.address]

    def hear_hang_up(self, peer: str) -> None:
        self._driven.hung_up([peer])

    def _tick(self, time: float) -> None:
        if time == self._tick_at:
            self._ticked_at = max(time, self._ticked_at)
            self._driven.tick()

    def _store(self, _: None) -> None:
        jobs, self._storing = self._storing, {}
        for job in jobs:
            job()


class _AuditedDesk(RoomDesk):
    sender_type = AuditedSender
    receiver_type = AuditedReceiver


class SimNode(Node):
    """The `Node` that users embed, with another driver, and with its rooms watched from outside."""

    _desk_type = _AuditedDesk
    _is_live = False

    def __init__(self, driver: SimDriver, **options: Any) -> None:
        self.driver = driver
        self.shutting_down = False
        name, options = node_name_of(driver.stream), options | {"standby": driver.stream != driver.name}
        super().__init__(name, transport="sim", leader=driver.world.address(name), **asdict(driver.place), **options)

    def _make_driver(self, site: Callable[[], Site], log: LogConfig, timeouts: Timeouts) -> Driver:
        return self.driver

    def run_loop(self, loop: Callable[[Node], object]) -> None:
        try:
            with without_real_sleeps(self.driver.name):
                result = loop(self)
        except RuntimeError:
            if self.shutting_down or self._host.deposed:  # what a closed node raises is how its loop learns of it
                return
            raise
        if isinstance(result, Coroutine | Generator):
            result.close()
            raise TypeError(f"the loop of {self.driver.name} must be a plain function, with no async or yield")
