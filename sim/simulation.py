"""The implementation of a `World`. The fuzzer and the planner also use it directly."""

from collections.abc import Callable
from difflib import get_close_matches
from itertools import islice
from typing import Any

from ..events.log.reading import read_store
from ..events.peers import node_name_of
from ..fsm import FAILED
from ..runtime import Node
from ..runtime.core import check_timeout
from ..runtime.handles import host_of
from .audit.assertions import report_failed_assertion
from .audit.liveness import describe, unfinished
from .driver import driver_of
from .environment import Environment
from .faults import FaultPlan
from .injector import Injector
from .scheduler import StalledError

_DRAIN_S = 3 * 3600
"""How long work may take to end once all faults have healed. This is longer than every default deadline."""
_CHECK_EVERY_S = 1.0
_FREE_WITHIN_S = 600
"""How long loops may keep blocks once all work has ended."""
_MAX_FRUITLESS_STEPS = 100_000
_MEMBERSHIP = ("peer", "coordinator", "registration", "router", "worker")
"""The machines whose entities are seldom what a test is about."""


class Simulation(Environment):
    """An environment with nodes and faults in it, and the ways to let its time pass."""

    def __init__(self, plan: FaultPlan, limit_s: float, *environment: Any) -> None:
        super().__init__(*environment)
        self.limit_s = limit_s
        self.injector = Injector(self, plan)
        self.nodes = self.injector.nodes
        self.given_addresses: dict[str, str] = {}
        """By name, the address that the test was first given."""

    def check_names(self) -> None:
        """Raise `ValueError` if a fault names no node, or if the test has missed a node by a wrong name or address.

        Work that is sent there only fails by its deadline, which a test that tolerates failures would not notice.
        """
        self.injector.check_scheduled_names()
        dialled = [name for name, address in self.given_addresses.items() if address in self.control_plane.unanswered]
        for name in (*dialled, *self.registry.watchers):
            if name and not self.nodes.ranks_named(name) and (meant := self._node_meant_by(name)):
                raise ValueError(
                    f"no node is named {name!r}; did you mean {meant!r}?"
                    " For an address at which nobody listens, write one such as 'tcp://nobody:7000'"
                )
        for name, given in self.given_addresses.items():
            if given != (address := self.nodes.address(name)):
                raise ValueError(
                    f"world.address({name!r}) gave {given}, but the node was then added at {address}:"
                    " add the node before you ask for its address"
                )

    def run_for(self, seconds: float) -> None:
        end = self.scheduler.now + check_timeout(seconds)
        self.scheduler.run(end)
        while self.scheduler.interrupted:
            self.scheduler.run(end)

    def run_until(self, done: Callable[[], bool]) -> None:
        """Let virtual time pass until `done()` is true. Raise `StalledError` if it cannot become true in time."""
        scheduler = self.scheduler
        while not done():
            if scheduler.is_empty() or scheduler.now > self.limit_s:
                why = "nothing more can happen" if scheduler.is_empty() else f"limit_s={self.limit_s:g} has passed"
                waiting = [describe(entity) for entity in islice(unfinished(self.nodes, self.data_plane), 10)]
                if scheduler.timed:
                    loops = ", ".join(dict.fromkeys(process.name for process in scheduler.loops.values()))
                    waiting.append(f"loops on {loops} have not returned; for one that never does, use run(seconds)")
                raise StalledError("\n  ".join([f"the simulation stalled at {scheduler.now:g} s: {why}", *waiting]))
            scheduler.run(scheduler.now + _CHECK_EVERY_S)

    def run_with_deadline(self, done: Callable[[], object], deadline: float) -> bool:
        """Let time pass until `done()` is true or the virtual time `deadline` has come, and return whether it is."""
        while not (is_done := bool(done())) and self.scheduler.now < deadline:
            self.run_for(_CHECK_EVERY_S)
        return is_done

    def is_idle(self) -> bool:
        """Return whether every loop has returned or waits with no time limit, and nothing is under way."""
        scheduler = self.scheduler
        if scheduler.is_empty():
            return True
        if scheduler.timed or scheduler.has_due_actions() or self.injector.has_more_to_do():
            return False
        if not scheduler.loops and self.nodes.has_loops():
            return True
        return not any(unfinished(self.nodes, self.data_plane, users_too=True))

    def run_at_exit(self) -> None:
        """Run a world that the test has left without running it. Give up soon if its loops keep waking in vain."""
        last_seq = last_record_step = 0

        def is_idle() -> bool:
            nonlocal last_seq, last_record_step
            if (seq := sum(host_of(node).engine.seq for node in self.nodes.values())) != last_seq:
                last_seq, last_record_step = seq, self.scheduler.steps
            elif self.scheduler.steps - last_record_step > _MAX_FRUITLESS_STEPS:
                raise StalledError(
                    "the with block ended before the world had run, and its loops do not return by themselves:"
                    " call world.run(seconds) inside the block"
                )
            return self.is_idle()

        self.run_until(is_idle)

    def has_quarantine(self) -> bool:
        return any(node.quarantined() for node in self.nodes.values() if not driver_of(node).dead)

    def drain(self) -> None:
        """Heal every fault, let all work end, and report what does not end as a violation."""
        self.injector.heal()
        end = max(self.scheduler.now, self.control_plane.quiet_at, self.data_plane.quiet_at) + _DRAIN_S
        self.run_for(2 * self.control_plane.latency_s)
        self.run_with_deadline(lambda: self._has_hung() or self._is_drained(), end)
        for stuck in () if self._has_hung() else unfinished(self.nodes, self.data_plane):
            why = f"{describe(stuck)}, long after all faults ended"
            self.checker.report("leak", driver_of(stuck.node).name, stuck.entity.key, why)
        running = [name for name, node in self.nodes.items() if driver_of(node) in self.scheduler.loops.values()]
        for name in self.collectives.stuck(running):
            self.checker.report("rank_split", name, name, "it waits in agree() for a rank whose loop has returned")

    def wait_for_loops(self) -> None:
        """Give the loops time to free their blocks and await their tasks, and report the blocks that they keep."""
        checks_blocks = "block_leak" not in self.checker.allowed

        def is_settled() -> bool:
            is_awaiting = any(loop.has_unseen_exceptions() for loop in self.event_loops)
            return not (self.scheduler.timed and (is_awaiting or (checks_blocks and self._kept_blocks())))

        if not self.checker.violations:
            self.run_with_deadline(is_settled, self.scheduler.now + _FREE_WITHIN_S)
            for name, what in self._kept_blocks() if self._is_drained() else ():
                self.checker.report("block_leak", name, "", f"{what}, although all work has ended")

    def report_lost_exceptions(self) -> None:
        for name, node in self.nodes.items():  # An assertion that changed no entity has not been seen yet.
            report_failed_assertion(self.checker, name, host_of(node).engine, None)
        for loop in self.event_loops:
            for what in loop.lost_exceptions():
                self.checker.report("lost_exception", loop.process.name, "", what)

    def likeliest_key(self) -> str | None:
        """Return the key whose story best explains a failed test: that of the first failure, or else the last event."""
        with self.disks.readable() as stores:
            records = [record for store in stores for record in read_store(store) if record.machine not in _MEMBERSHIP]
        failed = (record for record in records if record.after == FAILED)
        first = min(failed, key=lambda record: record.time, default=None)
        record = first or max(records, key=lambda record: record.time, default=None)
        return record and record.key

    def store_logs(self) -> None:
        for name in self.nodes:
            self.nodes.store_log(name)

    def shut_down(self) -> None:
        """Store every node's log, end its process, and close the log file."""
        for name in self.nodes:
            self.nodes.kill(name, keep_log_tail=True)
        self.scheduler.unwind_killed()
        while self.event_loops:
            self.event_loops.pop().discard()
        self.watchdog.stop()
        self.disks.close()

    def _node_meant_by(self, unknown: str) -> str | None:
        """Return a node with a similar name, or else one that has had work for a peer but has never talked to anyone.

        If there is neither, the test presumably wants a peer that does not exist.
        """
        similar = get_close_matches(unknown, [*map(node_name_of, self.nodes), *self.leases], cutoff=0.7)
        dialers = (process.name for processes in self.registry.watchers.values() for process in processes)
        talkers = {*map(node_name_of, (*self.control_plane.senders, *dialers))}
        busy = (node_name_of(name) for name, node in self.nodes.items() if _has_used_a_protocol(node))
        return next(iter(similar or (name for name in busy if name not in talkers)), None)

    def _has_hung(self) -> bool:
        return any(violation.kind == "hang" for violation in self.checker.violations)

    def _kept_blocks(self) -> list[tuple[str, str]]:
        running = {
            name: driver_of(n) for name, n in self.nodes.items() if not (driver_of(n).dead or host_of(n).is_closed)
        }
        return [(name, what) for name, driver in running.items() for held in driver.block_holders if (what := held())]

    def _is_drained(self) -> bool:
        if self.data_plane.in_flight or self.scheduler.now < self.control_plane.quiet_at:
            return False
        logs_work = all(host.is_closed or not host.log_writer.error for host in map(host_of, self.nodes.values()))
        return logs_work and not any(unfinished(self.nodes, self.data_plane))


def _has_used_a_protocol(node: Node) -> bool:
    stores = host_of(node).engine.stores.values()
    return any(store.is_built_in and (store.open or store.tombstones) for store in stores)
