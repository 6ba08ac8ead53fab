"""The driver that connects a real node to a simulated environment."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from ..events.errors import KvratchetError
from ..events.log.store import LogStore
from ..events.peers import address_of
from ..fsm.room.sharding import RankLayout
from ..runtime.core.driver import AsyncWaiter, DriverCallbacks
from ..runtime.core.user_calls import AsyncRunner, Done
from ..runtime.handles import check_sleep, host_of
from ..transports.address import Site, split_address
from ..transports.memory import Memory
from ..transports.plugin import Transport
from .blocking_calls import Clock, in_virtual_time
from .data_plane import SimTransport
from .discovery import SimDiscovery
from .environment import Environment
from .node_process import NodeProcess
from .scheduler import MIN_SLEEP_S, VirtualWaiter
from .shared_log import SharedLog
from .tiers import SimTiers

if TYPE_CHECKING:
    from .event_loop import VirtualEventLoop

_SYNC_S = 0.0005
"""How long a write to the log takes."""
_TIMER_RANK = 1


class SimDriver(NodeProcess):
    """The `Driver` of a simulated node. Its clock, its network and its disk are those of the environment."""

    is_simulated = True

    def __init__(
        self,
        env: Environment,
        name: str,
        stream: str,
        incarnation: int,
        address: str,
        layout: RankLayout,
        skew_s: float,
    ) -> None:
        super().__init__(name, stream, incarnation, address, layout)
        self.env = env
        self.site = Site(*split_address(address))
        self.is_shutting_down = self.is_deposed = False
        self.event_loops: list[VirtualEventLoop] = []
        self.block_holders: list[Callable[[], str | None]] = []
        """For each allocator and cache, a function that describes the blocks that users have not given back."""
        self.on_deposed: Callable[[str], None] | None = None
        """On a standby, the function that restarts it, given its name."""
        self.tiers: list[SimTiers] = []
        self._scheduler = env.scheduler
        self._busy_candidates: dict[str, NodeProcess] = {}
        """The probed peers whose process has answered although their node is not running."""
        self._skew_s = skew_s
        self._tick_at = math.inf
        self._ticked_at = -math.inf
        self._storing: dict[Callable[[], None], None] = {}
        """The log writes that wait for the next sync, in order."""

    @property
    def flush_s(self) -> float:
        """How long a record may wait in memory. It is long, for speed, unless the node has a failing disk to notice."""
        return 0.05 if self.env.disks.of(self.name).failures else 30.0

    def now(self) -> float:
        self._scheduler.check_thread()
        now = self._scheduler.now + self._skew_s
        # Rounding in the skew must not make a timer look early, or it would be set again for ever.
        return float(now if now > self._ticked_at else self._ticked_at)

    def working_time(self) -> float:
        """Return the time on a clock that stops while the node's loops are paused or hung."""
        return self._scheduler.now - self.stopped_s

    def sleep(self, seconds: float) -> None:
        seconds = check_sleep(seconds)  # A user's `time.sleep` comes here too.
        self.waiter().wait(max(seconds, MIN_SLEEP_S))

    def waiter(self) -> VirtualWaiter:
        self._scheduler.check_thread()
        return VirtualWaiter(self._scheduler, self.env.run_until)

    async def sleep_async(self, seconds: float) -> None:
        import asyncio  # A simulation without async code does without asyncio and anyio.

        from .awaiting import running_loop

        running_loop()
        await asyncio.sleep(seconds)

    def async_waiter(self) -> AsyncWaiter:
        from .awaiting import VirtualTaskWaiter

        return VirtualTaskWaiter()

    async def in_thread(self, call: Callable[[], None]) -> None:
        from .awaiting import run_to_end

        await run_to_end(call)

    def new_event_loop(self) -> "VirtualEventLoop":
        from .awaiting import adapt_libraries
        from .event_loop import VirtualEventLoop

        adapt_libraries()
        seed = f"{self.env.seed}/{self.name}/{self.incarnation}/{len(self.event_loops)}"
        self.event_loops.append(loop := VirtualEventLoop(self._scheduler, self, seed))
        self.env.event_loops.append(loop)
        return loop

    def start_async(self, main: Awaitable[object]) -> None:
        """Run a user's `async` loop. If the node's handlers have already made an event loop, it joins that one."""
        unused = (loop for loop in self.event_loops if not loop.has_main)
        (next(unused, None) or self.new_event_loop()).start(main)

    def spawn(self, loop: Callable[[], object]) -> None:
        """Start a user's function as a loop of this process, in which its own sleeps and waits take virtual time."""

        def run() -> None:
            self.env.watchdog.start()
            with in_virtual_time(Clock(self.now, self.sleep, self.waiter, self._may_wait_for_thread)):
                loop()

        if not self.dead:
            self._scheduler.spawn(self, run)

    def _may_wait_for_thread(self) -> bool:
        return not self.has_several_loops and self.env.watchdog.has_real_threads()

    def is_from_closing(self, error: BaseException) -> bool:
        """Return whether an error is only how a loop learns that its node has closed or is deposed."""
        is_ours = type(error) is RuntimeError or (isinstance(error, RuntimeError) and isinstance(error, KvratchetError))
        return is_ours and (self.is_shutting_down or self.is_deposed)

    def watch_blocks(self, describe_held: Callable[[], str | None]) -> None:
        self.block_holders.append(describe_held)

    def all_gather(self, group: Any, data: bytes) -> list[bytes]:
        return self.env.collectives.all_gather(self, data, self.waiter())

    def note_poll(self) -> None:
        self._scheduler.count_poll()

    def open_log(self, stream: str, durable: bool) -> LogStore:
        env, own = self.env, self.env.disks.of(self.name)
        if stream == self.name:
            return own
        return SharedLog(env.disks.of(stream), env.leases[stream], self.name, own, env.control_plane, self._scheduler)

    def open_discovery(self, url: str | None, lease_s: float) -> SimDiscovery:
        return SimDiscovery(self.env.registry, self)

    def load_transport(self, name: str) -> Transport:
        return SimTransport(self.env.data_plane, self)

    def open_tiers(self, pool: Memory, directory: str | None) -> SimTiers:
        self.tiers.append(SimTiers(self.env, self.name, self.sleep, pool, directory))
        return self.tiers[-1]

    def start(self, callbacks: DriverCallbacks) -> None:
        self.callbacks = callbacks
        self.env.control_plane.listening[self.address] = self

    def wake_at(self, time: float) -> None:
        self._tick_at = time
        if time < math.inf:
            self._scheduler.at(time - self._skew_s, self, self._tick, time, _TIMER_RANK)

    def send(
        self, to: str, message: bytes, identity: int, *, is_heartbeat: bool = False, is_gone: bool = False
    ) -> None:
        if self.running:
            self.env.control_plane.send(self.name, to, message)
        else:  # The test itself has called a paused node, which sends once it resumes.
            self._scheduler.at(self._scheduler.now, self, lambda _: self.send(to, message, identity))

    def flush_sends(self) -> None:
        """Do nothing, because `send` holds no message back."""

    def is_connected(self, peer: str) -> bool:
        process = self.env.control_plane.listening.get(address_of(peer))
        return process is not None and peer == process.peer

    def forget(self, peer: str) -> None:
        """Do nothing, because there are no connections to give up."""

    def probe(self, peers: Sequence[str]) -> None:
        control_plane = self.env.control_plane
        self._busy_candidates = {
            peer: process
            for peer in peers
            if (process := control_plane.listening.get(address_of(peer))) is not None
            and not self.env.stopped[process.name]
            and not (control_plane.is_cut(self.name, process.name) or control_plane.is_cut(process.name, self.name))
            and not process.running
        }

    def busy_peers(self) -> list[str]:
        return [peer for peer, process in self._busy_candidates.items() if not process.running]

    def run_log_write(self, job: Callable[[], None]) -> None:
        if not self._storing:
            self._scheduler.at(self._scheduler.now + _SYNC_S, self, self._store)
        self._storing[job] = None

    def run_logging(self, job: Callable[[], None]) -> None:
        self._scheduler.at(self._scheduler.now, self, lambda _: job())

    def run_in_background(self, job: Callable[[], None]) -> None:
        if not self.dead:
            self._scheduler.spawn(self, job)

    def run_effect_handler(self, job: Callable[[], None]) -> None:
        self.spawn(job)

    run_delivery = run_effect_handler

    def async_runner(self) -> "_LazyRunner":
        return _LazyRunner(self)

    def stop(self, timeout: float = 0) -> None:
        if not self.dead:
            self._store(None)
            self.stop_listening()

    def stop_listening(self) -> None:
        """Give up the node's address, unless a later incarnation has taken it."""
        if self.env.control_plane.listening.get(self.address) is self:
            del self.env.control_plane.listening[self.address]

    def _tick(self, time: float) -> None:
        if time == self._tick_at:
            self._ticked_at = max(time, self._ticked_at)
            self.callbacks.tick()

    def _store(self, _: None) -> None:
        jobs, self._storing = self._storing, {}
        for job in jobs:
            job()


class _LazyRunner:
    """The `AsyncRunner` of a simulated node. It uses the caller's event loop, or else the node's first."""

    def __init__(self, driver: SimDriver) -> None:
        self._driver = driver
        self._loop = next((loop for loop in driver.event_loops if loop.is_current()), None)
        self._runner: AsyncRunner | None = None

    def run(self, awaitable: Awaitable[object], done: Done) -> None:
        from ..runtime.core.event_loops import EventLoop

        if self._runner is None:
            driver = self._driver
            self._runner = EventLoop(self._loop or next(iter(driver.event_loops), None) or driver.new_event_loop())
        self._runner.run(awaitable, lambda result, error: None if self._driver.dead else done(result, error))

    def is_current(self) -> bool:
        loop = self._loop or next(iter(self._driver.event_loops), None)
        return loop is not None and loop.is_current()

    def stop(self) -> None:
        if self._runner is not None:
            self._runner.stop()


def driver_of(node: object) -> SimDriver:
    """Return the driver of a simulated `Node`."""
    return cast(SimDriver, host_of(node).driver)
