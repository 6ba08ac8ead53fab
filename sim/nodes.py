"""The nodes of a simulation: adding them, starting their incarnations, and stopping those."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from msgspec.structs import asdict

from ..events.log.store import LogError
from ..events.peers import check_name, node_name_of, rank_name
from ..fsm.room.sharding import RankLayout
from ..runtime import Node, QuarantineError
from ..runtime.handles import host_of
from ..runtime.node import make_node
from ..transports.address import join_address, split_address
from .audit.assertions import report_failed_assertion
from .audit.service import AuditService
from .driver import SimDriver, driver_of
from .environment import Environment
from .shared_log import LeaseRow

NODE_OPTIONS = ("machines", "effects", "durable", "timeouts")
RANK_OPTIONS = ("world_size", "stages", "groups")

Loop = Callable[[Node], object]


class _NodeSpec(NamedTuple):
    """How to start one rank of a node, at first and after each restart."""

    address: str
    layout: RankLayout
    loops: Sequence[Loop]
    options: dict[str, Any]
    standby_for: str | None


class NodeTable(dict[str, Node]):
    """The latest incarnation of each rank, by its name. These are the same `Node` objects that run live.

    Args:
        skew_of: Returns how far the clock of a node that starts now is off.
        restart: Restarts the named standby, which has been deposed.
    """

    def __init__(self, env: Environment, skew_of: Callable[[str], float], restart: Callable[[str], None]) -> None:
        super().__init__()
        self._env = env
        self._skew_of = skew_of
        self._restart = restart
        self._specs: dict[str, _NodeSpec] = {}
        self._incarnations: Counter[str] = Counter()

    def ranks_named(self, name: str) -> list[str]:
        """Return the ranks that a name stands for: one rank, all ranks of a node, or all standbys for that name."""
        if name in self._specs:
            return [name]
        return [rank for rank, spec in self._specs.items() if name in (node_name_of(rank), spec.standby_for)]

    def current(self, name: str) -> Node:
        """Return the node that a name stands for: its first rank, or the standby that led last."""
        return max((self[rank] for rank in self.ranks_named(name)), key=lambda node: host_of(node).epoch)

    def address(self, name: str) -> str:
        """Return what peers dial to reach a name, whether or not the node exists yet."""
        if name in self._env.leases:
            return name
        ranks = self.ranks_named(name)
        return self._specs[ranks[0]].address if ranks else f"tcp://{check_name(name)}:7000"

    def has_loops(self) -> bool:
        return any(spec.loops for spec in self._specs.values())

    def add(self, name: str, loops: Sequence[Loop], listen: str | None, options: dict[str, Any]) -> Node:
        """Start every rank of a new node, and return rank 0."""
        known = (*NODE_OPTIONS, *RANK_OPTIONS, "standby_for")
        if unknown := options.keys() - {*known, "_services"}:
            raise TypeError(f"a simulated node takes {', '.join(known)}, not {', '.join(sorted(unknown))}")
        shape = {option: options.pop(option) for option in RANK_OPTIONS if option in options}
        name = check_name(name)
        size, (host, port) = RankLayout(**shape).world_size, split_address(listen or self.address(name))
        if (leader := options.pop("standby_for", None)) is not None:
            if size > 1 or leader == name or (self.ranks_named(check_name(leader)) and leader not in self._env.leases):
                raise ValueError("a standby has one rank, and stands by for a name that no other node has")
            self._env.leases.setdefault(leader, LeaseRow())
        specs = {
            rank_name(name, rank, size): _NodeSpec(
                join_address(host, port + rank), RankLayout(rank, **shape), loops, options, leader
            )
            for rank in range(size)
        }
        taken = {spec.address for spec in self._specs.values()}
        if self.ranks_named(name) or any(spec.address in taken for spec in specs.values()):
            raise ValueError(f"this world already has a node named {name!r} or listening on {join_address(host, port)}")
        self._specs |= specs
        try:
            return [self.boot(rank) for rank in specs][0]  # noqa: RUF015 (every rank has to start)
        except Exception:
            self._specs = {rank: spec for rank, spec in self._specs.items() if rank not in specs}
            raise

    def boot(self, name: str) -> Node:
        """Start the next incarnation of a rank, with its loops."""
        address, layout, loops, options, standby_for = self._specs[name]
        self._incarnations[stream := standby_for or name] += 1
        driver = SimDriver(self._env, name, stream, self._incarnations[stream], address, layout, self._skew_of(name))
        driver.on_deposed = self._restart if standby_for else None
        arguments: dict[str, Any] = options | asdict(layout)
        services = (*arguments.pop("_services", ()), AuditService)
        node_name = node_name_of(stream)
        leader = self.address(node_name)
        node = self[name] = make_node(
            node_name, driver=driver, services=services, leader=leader, standby=bool(standby_for), **arguments
        )
        driver.has_several_loops = len(loops) > 1
        for loop in loops:
            start_loop(node, loop)
        return node

    def shut_down(self, name: str) -> None:
        """Close a rank's node, as its process would on SIGTERM, and then end the process."""
        node, driver, scheduler = self[name], driver_of(self[name]), self._env.scheduler

        def close() -> None:
            with suppress(QuarantineError, LogError):  # The process exits all the same.
                node.close()
            scheduler.at(scheduler.now, driver, lambda _: self.kill(name, keep_log_tail=False))

        if not driver.dead:
            driver.is_shutting_down = True
            scheduler.spawn(driver, close)

    def kill(self, name: str, *, keep_log_tail: bool) -> None:
        """End a rank's process at once. Unless `keep_log_tail`, the records that it has not yet stored are lost."""
        driver = driver_of(self[name])
        if not driver.dead:
            report_failed_assertion(self._env.checker, name, host_of(self[name]).engine, None)
            if keep_log_tail:
                self.store_log(name)
            driver.stop_listening()
            self._env.scheduler.kill(driver)

    def store_log(self, name: str) -> None:
        """Store the records that a rank still has in memory."""
        host = host_of(self[name])
        if host.is_active and not (driver_of(self[name]).dead or host.is_closed):
            host.flush()
            host.log_writer.store()
            host.log_writer.store_snapshot()


def start_loop(node: Node, loop: Loop) -> None:
    """Start a user's loop on a simulated node. If it returns an awaitable, that runs on an event loop."""
    driver = driver_of(node)

    def run() -> None:
        try:
            result = loop(node)
        except RuntimeError as error:
            if driver.is_from_closing(error):
                return
            raise
        if isinstance(result, Awaitable):
            driver.start_async(cast(Awaitable[object], result))
        elif isinstance(result, Generator | AsyncGenerator):
            raise TypeError(f"the loop of {driver.name} must be a function or an async def, with no yield")

    driver.spawn(run)
