"""A group's leader, which gathers its ranks at a barrier and then gives them one command at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...events import Failure, KvratchetError
from ...fsm.group.barrier_leader import GATHERING, BarrierLeaderData
from ...fsm.group.command import COMMAND, DONE, QUEUED, Abandon, CommandData, Issue, Start, not_started_failure
from ...fsm.group.group import GROUP, Close, Exited, Form, GroupData
from ...fsm.group.protocol import CLOSED_FAILURE, RankFailure, member_name
from ...fsm.table import FAILED, Entity, Expired, Fail
from ...fsm.timers import MIN_DEADLINE_S
from ..core import Waiting, blocking, check_timeout
from ..handles import EntityHandle, check_listens, check_seconds, host_of, impl_of, unpack
from ..node import Node
from .barrier import BarrierLeader
from .service import GroupService

TIMEOUT_S = 600.0


class WorkerError(KvratchetError, RuntimeError):
    """A command of a `WorkerGroup` failed, or the group did. A `TieredCache` raises it for its ranks too."""

    def __init__(
        self,
        what: str,
        failure: Failure,
        failures: Mapping[int, RankFailure] | None = None,
        unfinished: tuple[int, ...] = (),
    ) -> None:
        super().__init__(what, failure, failures, unfinished)
        self.failure = failure
        """The first cause. Its code is that of a `RankFailure`, except that `busy` is `not_started` here and `lost` is
        `rank_lost`. A start may also fail with a code of the barrier at which the ranks meet, such as `peer_gone`.
        After `close` it is `closed`."""
        self.failures = dict(failures or {})
        """The cause for each rank that failed."""
        self.unfinished = unfinished
        """The other ranks that had not answered."""

    def __str__(self) -> str:
        ranks_by_cause: dict[str, list[int]] = {}
        for rank, cause in sorted(self.failures.items()):
            ranks_by_cause.setdefault(cause.traceback.rstrip() or cause.message, []).append(rank)
        lines = [f"{self.args[0]} failed: {self.failure.message}"]
        for cause, ranks in ranks_by_cause.items():
            if cause not in self.failure.message:
                lines.append(f"rank {', '.join(map(str, ranks))}: {cause}")
        if self.unfinished:
            lines.append(f"rank {', '.join(map(str, self.unfinished))} had not answered")
        return "\n".join(lines)


@dataclass(eq=False)
class PendingCommand:
    """A command that somebody waits for. Its outcome is set once, so a late answer changes nothing."""

    key: str
    what: str
    """Names the command in error messages."""
    outcome: list[bytes] | WorkerError | None = None


class GroupLeader(EntityHandle[GroupData]):
    """Forms a group, and runs its commands in order. The group's entity exists only once all ranks have joined."""

    def __init__(self, node: Node, name: str, generation: int, world_size: int, timeout: float, grace_s: float) -> None:
        super().__init__(host := check_listens(host_of(node)), host.service(GroupService), GROUP)
        self.on_change: Callable[[], None] | None = None
        """Called at the end of each step in which the group has changed or a command has ended."""
        self._name = node.name
        self._start_s = check_seconds(timeout, "timeout")
        self._start_due_at = host.driver.now() + self._start_s
        self._grace_s = check_seconds(grace_s, "grace")
        self._is_formed = False
        self._lost_early: dict[int, RankFailure] = {}
        self._pending: dict[str, PendingCommand] = {}
        self._commands: dict[str, Entity[CommandData]] = {}
        """The commands in the order of their issue, each until no rank can still be running it."""
        self._ended: dict[str, None] = {}
        """Those of them that are done or have failed."""
        self._running: str | None = None
        self._busy_at_end: tuple[int, ...] = ()
        self._last_serial = 0
        with host.lock:
            members = [member_name(rank, world_size) for rank in range(world_size)]
            self._barrier_handle = BarrierLeader(node, name, members, generation=generation, timeout=timeout)
            self._barrier = impl_of(self._barrier_handle)
            self.key = f"{name}@{generation}/{host.engine.node}/{next(host.serials)}"
            self._barrier.on_end = self._form
            self._barrier_handle.release(self.key)

    def wait_formed(self, what: str) -> None:
        """Wait until all ranks have joined, and raise `WorkerError` if they do not."""
        # The barrier counts its timeout afresh in each state, so the limit on the whole start is kept here.
        self.host.waits.wait(self._barrier, self._barrier.has_ended, self._start_time_left())
        with self.host.lock:
            if self.host.is_running() and not self._barrier.has_ended():
                self._expire_barrier()
            barrier = self._barrier.entity
            if barrier.failure is not None:
                failures = self._lost_early or _ranks_at_fault(barrier.data, barrier.failure)
                raise WorkerError(what, barrier.failure, failures)

    def check_alive(self, what: str) -> None:
        if self.has_ended():
            raise WorkerError(what, self.entity.failure or CLOSED_FAILURE, dict(self.entity.data.lost))

    def is_settled(self, pending: PendingCommand) -> bool:
        """Return whether no rank can still be running the command."""
        return pending.key not in self._commands and not (self.has_ended() and type(pending.outcome) is WorkerError)

    def issue(self, name: str, arguments: bytes, timeout: float, request: str | None, what: str) -> PendingCommand:
        """Queue a command, and start it at once if no other is under way."""
        host = self.host
        with host.lock:
            self.check_alive(what)
            host.check_open()
            key = f"{self.key}/{next(host.serials)}"
            pending = self._pending[key] = PendingCommand(key, what)
            start = None if self._commands else self._next_start()
            due_at = host.now() + timeout
            host.submit(COMMAND, key, Issue(self.key, name, arguments, due_at, self._grace_s, start, request))
            return pending

    def results_of(self, pending: PendingCommand, type: Any) -> Waiting[list[Any]]:
        """Wait for a command, and return its results by rank. If the caller is cancelled first, it never starts."""
        try:
            yield self.host.until(pending, lambda: pending.outcome is not None, None)
        finally:
            with self.host.lock:
                if pending.outcome is None and self.host.is_running():
                    self.host.submit(COMMAND, pending.key, Fail(Failure("cancelled", "its caller stopped waiting")))
        if pending.outcome is None:
            raise RuntimeError(f"{pending.what} was cut short, since node {self._name} has stopped")
        if isinstance(pending.outcome, WorkerError):
            raise pending.outcome
        return [unpack(result, type, f"rank {rank}'s result") for rank, result in enumerate(pending.outcome)]

    @blocking
    def run_at_start(self, name: str, arguments: bytes, what: str, type: Any = Any) -> Waiting[list[Any]]:
        """Run one of the commands that make up a start. They share the start's timeout."""
        pending = self.issue(name, arguments, self._start_time_left(), None, what)
        return (yield from self.results_of(pending, type))

    def note_exit(self, rank: int, why: str) -> None:
        """Note that the process of a launched rank has exited."""
        with self.host.lock:
            if not self.host.is_running():
                return
            if self._is_formed:
                self.host.submit(GROUP, self.key, Exited(rank, why))
            elif not self._barrier.has_ended():
                self._lost_early[rank] = RankFailure("lost", why)
                self._barrier.fail(Failure("rank_lost", f"rank {rank} was lost: {why}"))

    def disband(self, failure: Failure | None = None) -> tuple[int, ...]:
        """End the group, and return the ranks that are in the middle of a command or of joining."""
        with self.host.lock:
            self._barrier_handle.close()
            if not self._is_formed:
                return tuple(range(len(self._barrier.entity.data.seats)))
            busy = self._busy_ranks()
            self.submit(Close() if failure is None else Fail(failure))
            return busy

    def close(self, timeout: float | None) -> None:
        """End the group, and wait until its ranks have left."""
        if not self.host.is_forked_copy:  # In a forked child, the ranks are the parent's.
            check_timeout(timeout)
            self.disband()
            self.host.waits.wait(self, lambda: not (self._is_formed and self.entity.data.awaited()), timeout)

    def refresh(self) -> None:
        """Give ended commands their outcomes, and start the next one."""
        host, group = self.host, self.entity
        if self.has_ended():
            self._busy_at_end = self._busy_ranks()
            abandon = Abandon(group.failure or CLOSED_FAILURE, group.data.lost)
            for key, command in list(self._commands.items()):
                if command.state == QUEUED or not command.data.is_settled():
                    host.submit(COMMAND, key, abandon)
        for command in [self._commands[key] for key in self._ended]:
            if pending := self._pending.pop(command.key, None):
                pending.outcome = self._outcome(command, pending.what)
                host.waits.wake(pending)
            if command.data.is_settled():
                del self._commands[command.key], self._ended[command.key]
        if self._commands and self._running not in self._commands:
            self._start(next(iter(self._commands.values())))
        if self.on_change is not None:
            host.to_refresh[self.on_change] = None
        was_open = self in self._open_handles
        super().refresh()
        if was_open and self not in self._open_handles:
            host.engine.unwatch(COMMAND, self._command_changed)

    def _start_time_left(self) -> float:
        return max(0.0, self._start_due_at - self.host.driver.now())

    def _expire_barrier(self) -> None:
        barrier = self._barrier.entity
        if barrier.state == GATHERING:  # This state has no deadline, and so no edge for `Expired`.
            late = ", ".join(barrier.data.missing())
            self._barrier.fail(Failure("deadline", f"{late} did not arrive within {self._start_s:g} s"))
        else:
            self._barrier.submit(Expired(self._start_s))

    def _form(self) -> None:
        barrier = self._barrier.entity
        if barrier.failure is None:
            self._is_formed = True
            self.host.engine.watch(COMMAND, self._command_changed)
            self.begin(self.key, Form(tuple(slot.peer for slot in barrier.data.seats)))

    def _end_with_node(self) -> None:
        self.submit(Close())

    def _start(self, command: Entity[CommandData]) -> None:
        """Start a queued command. If it has under a millisecond left, fail it, so that no rank runs it in vain."""
        issue = command.data.issue
        assert issue is not None
        has_time = issue.due_at - self.host.now() >= MIN_DEADLINE_S
        self.host.submit(COMMAND, command.key, self._next_start() if has_time else Fail(not_started_failure()))

    def _next_start(self) -> Start:
        return Start(self._last_serial + 1, self.entity.data.peers)

    def _busy_ranks(self) -> tuple[int, ...]:
        running = self._commands.get(self._running or "")
        return running.data.awaited if running else self._busy_at_end

    def _command_changed(self, _: Entity[CommandData], after: Entity[CommandData]) -> None:
        if after.key in self._commands or after.key in self._pending:
            self._commands[after.key] = after
            # A serial counts as used only once it is recorded. If Ctrl-C skipped one, ranks would wait for it for ever.
            if after.data.start is not None and after.data.start.serial > self._last_serial:
                self._running, self._last_serial = after.key, after.data.start.serial
            if after.state in (DONE, FAILED):
                self._ended[after.key] = None
                self.host.to_refresh[self.refresh] = None

    def _outcome(self, command: Entity[CommandData], what: str) -> list[bytes] | WorkerError:
        if command.failure is None:
            return [result for _, result in sorted(command.data.results)]
        failures = dict(command.data.failures)
        if command.failure.code == "not_started":
            why = "it is still running an earlier command; if that cannot end, close the group and start another"
            failures = {rank: RankFailure("busy", why, self.entity.data.peers[rank]) for rank in self._busy_ranks()}
        unfinished = tuple(rank for rank in command.data.awaited if rank not in failures)
        return WorkerError(what, command.failure, failures, unfinished)


def _ranks_at_fault(barrier: BarrierLeaderData, failure: Failure) -> dict[int, RankFailure]:
    """Return the ranks that made a start's barrier fail, each with its cause."""
    absent = [slot.member for slot in barrier.seats if not slot.peer]
    at_fault = set(barrier.lost or absent or barrier.missing())
    code = "deadline" if failure.code == "deadline" else "lost"
    return {
        rank: RankFailure(code if slot.peer else "absent", failure.message, slot.peer or None)
        for rank, slot in enumerate(barrier.seats)
        if slot.member in at_fault
    }
