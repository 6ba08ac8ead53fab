"""A group's leader: gathers its ranks at a barrier, then gives them one command at a time."""

# pyright: reportPrivateUsage=false

from collections.abc import Mapping

from ...events.errors import KvratchetError
from ...events.event import Failure
from ...fsm.group.command import COMMAND, DONE, QUEUED, Abandon, CommandData, Issue, Start
from ...fsm.group.group import GROUP, Close, Exited, Form, GroupData
from ...fsm.group.protocol import CLOSED_FAILURE, RankFailure, member_name
from ...fsm.table import FAILED, Entity, Fail
from ..core.host import Stale
from ..handles.handle import Handle
from ..node import Node, host_of
from .barrier import BarrierLeader

TIMEOUT_S = 600.0


class WorkerError(KvratchetError, RuntimeError):
    """A command, or a group's start, failed.

    `failures` maps each failed rank to its cause. `unfinished` are the other ranks that had not answered.
    """

    def __init__(
        self,
        what: str,
        failure: Failure,
        failures: Mapping[int, RankFailure] | None = None,
        unfinished: tuple[int, ...] = (),
    ) -> None:
        super().__init__(what, failure, failures, unfinished)
        self.failure = failure
        self.failures = dict(failures or {})
        self.unfinished = unfinished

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


class PendingCommand:
    """A command that somebody waits for. Its outcome is set once, so a late answer changes nothing."""

    def __init__(self, key: str, what: str) -> None:
        self.key = key
        self.what = what
        self.outcome: list[bytes] | WorkerError | None = None

    def has_ended(self) -> bool:
        return self.outcome is not None


class GroupLeader(Handle[GroupData]):
    def __init__(self, node: Node, name: str, generation: int, world_size: int, timeout: float, grace_s: float) -> None:
        super().__init__(host_of(node), GROUP)
        self.watcher: Stale | None = None
        """It is published after each change of the group or of a command."""
        self._grace_s = grace_s
        self._formed = False
        self._lost_early: dict[int, RankFailure] = {}
        self._pending: dict[str, PendingCommand] = {}
        self._commands: dict[str, Entity[CommandData]] = {}
        """In the order of their issue, until no rank can still be running them."""
        self._ended: dict[str, None] = {}
        """Those of them that are done or have failed."""
        self._running: str | None = None
        self._busy_at_end: tuple[int, ...] = ()
        self._started = 0
        with self._host.lock:
            seats = [member_name(rank, world_size) for rank in range(world_size)]
            self.barrier = BarrierLeader(node, name, seats, generation=generation, timeout=timeout)
            self._key = f"{name}@{generation}/{self._host.engine.node}/{next(self._host.serials)}"
            self.barrier._then = self._form
            self.barrier.release(self._key)

    def wait_formed(self, what: str) -> None:
        self._host.waits.until(self.barrier, self.barrier._has_ended, None)
        with self._host.lock:
            barrier = self.barrier._entity
            if barrier.failure is None:
                return
            failure, missing = barrier.failure, barrier.data.lost or barrier.data.missing()
            absent = {
                rank: RankFailure("lost" if seat.peer else "absent", failure.message, seat.peer or None)
                for rank, seat in enumerate(barrier.data.seats)
                if seat.member in missing
            }
            raise WorkerError(what, failure, self._lost_early or absent)

    def check_alive(self, what: str) -> None:
        if self._has_ended():
            raise WorkerError(what, self._entity.failure or CLOSED_FAILURE, dict(self._entity.data.lost))

    def is_settled(self, pending: PendingCommand) -> bool:
        """Whether no rank can still be running it."""
        return pending.key not in self._commands and not (self._has_ended() and type(pending.outcome) is WorkerError)

    def issue(self, name: str, arguments: bytes, timeout: float, request: str | None, what: str) -> PendingCommand:
        host = self._host
        with host.lock:
            self.check_alive(what)
            host.check_open()
            key = f"{self._key}/{next(host.serials)}"
            pending = self._pending[key] = PendingCommand(key, what)
            start = None if self._commands else self._next_start()
            due_at = host.now() + timeout
            host.submit(COMMAND, key, Issue(self._key, name, arguments, due_at, self._grace_s, start, request))
            return pending

    def forsake(self, pending: PendingCommand) -> None:
        """Nobody waits for it any more. If it has not started, it never will."""
        with self._host.lock:
            if self._host.is_running() and not pending.has_ended():
                self._host.submit(COMMAND, pending.key, Fail(Failure("cancelled", "its caller stopped waiting")))

    def exited(self, rank: int, why: str) -> None:
        with self._host.lock:
            if not self._host.is_running():
                return
            if self._formed:
                self._host.submit(GROUP, self._key, Exited(rank, why))
            elif not self.barrier._has_ended():
                self._lost_early[rank] = RankFailure("lost", why)
                self.barrier._fail(Failure("rank_lost", f"rank {rank} was lost: {why}"))

    def disband(self, failure: Failure | None = None) -> tuple[int, ...]:
        """Returns the ranks that are in the middle of a command, or else of joining."""
        with self._host.lock:
            self.barrier.close()
            if not self._formed:
                return tuple(range(len(self.barrier._entity.data.seats)))
            busy = self._busy_ranks()
            self._submit(Close() if failure is None else Fail(failure))
            return busy

    def wait_disbanded(self, timeout: float | None) -> None:
        self._host.waits.until(self, lambda: not (self._formed and self._entity.data.awaited()), timeout)

    def _form(self) -> None:
        barrier = self.barrier._entity
        if barrier.failure is None:
            self._formed = True
            self._host.engine.watch(COMMAND, self._command_changed)
            self._begin(self._key, Form(tuple(seat.peer for seat in barrier.data.seats)))
            self._host.on_close[self] = lambda: self._submit(Close())

    def _next_start(self) -> Start:
        return Start(self._started + 1, self._entity.data.peers)

    def _busy_ranks(self) -> tuple[int, ...]:
        running = self._commands.get(self._running or "")
        return running.data.awaited if running else self._busy_at_end

    def _command_changed(self, _: Entity[CommandData], after: Entity[CommandData]) -> None:
        if after.key in self._commands or after.key in self._pending:
            self._commands[after.key] = after
            # Only once it is recorded, since ranks would wait for ever for a serial that an interrupt had skipped.
            if after.data.start is not None and after.data.start.serial > self._started:
                self._running, self._started = after.key, after.data.start.serial
            if after.state in (DONE, FAILED):
                self._ended[after.key] = None
                self._host.stale[self] = None

    def _publish(self) -> None:
        host, group = self._host, self._entity
        if self._has_ended():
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
            host.submit(COMMAND, next(iter(self._commands)), self._next_start())
        if self.watcher is not None:
            host.stale[self.watcher] = None
        was_followed = self in host.on_close
        super()._publish()
        if was_followed and self not in host.on_close:
            host.engine.unwatch(COMMAND, self._command_changed)

    def _outcome(self, command: Entity[CommandData], what: str) -> list[bytes] | WorkerError:
        if command.failure is None:
            return [result for _, result in sorted(command.data.results)]
        failures = dict(command.data.failures)
        if command.failure.code == "not_started":
            why = "it is still running an earlier command; if that cannot end, close the group and start another"
            peers = self._entity.data.peers
            failures = {rank: RankFailure("busy", why, peers[rank]) for rank in self._busy_ranks()}
        unfinished = tuple(rank for rank in command.data.awaited if rank not in failures)
        return WorkerError(what, command.failure, failures, unfinished)
