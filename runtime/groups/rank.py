"""A rank's side of a group: it joins, then runs commands on the caller's thread until it is dismissed."""

# pyright: reportPrivateUsage=false

import inspect
import logging
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from ...events.event import Failure, Value
from ...events.text import failure_from, loggable
from ...fsm.group.protocol import CREATE, RankFailure, Run, member_name
from ...fsm.group.rank import BUSY, RANK, Conclude, Enrol, RankData
from ...fsm.peer.liveness import Timeouts
from ..handles.handle import Handle
from ..handles.validation import check_int
from ..handles.values import pack, unpack
from ..node import Node
from .barrier import BarrierError, BarrierMember
from .leader import TIMEOUT_S, WorkerError

Commands = Mapping[str, Callable[..., object]]
Create = Callable[..., Commands]

_YEAR_S = 365 * 86_400.0
_ADOPTED_TIMEOUTS = Timeouts(suspect=60.0, retire=60.0)
_STUCK_S = 1.0
_TRACEBACK_CHARACTERS = 2**16

_logger = logging.getLogger("kvratchet")


class GroupConfig(Value):
    """What a launched rank reads from its standard input, where no other user can see the secret."""

    create: str
    group: str
    leader: str
    secret: str
    log: str | None
    timeout: float


def serve_commands(
    create: Create,
    *,
    leader: str,
    name: str = "group",
    generation: int = 0,
    node: Node | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float = TIMEOUT_S,
) -> None:
    """Joins the group that `leader` adopts, and runs its commands. Returns when it is closed, and raises if it fails.

    Without `rank`, the process is the rank that its environment says, and exits if its group ends in mid-command.
    """
    if not callable(create):
        raise TypeError(f"create is a function, not {create!r}")
    owns_process = rank is None
    rank, world_size = _number(rank, "RANK"), _number(world_size, "WORLD_SIZE")
    with ExitStack() as stack:
        node = node or stack.enter_context(Node(f"{name}-{rank}", timeouts=_ADOPTED_TIMEOUTS))
        member = stack.enter_context(take_seat(node, leader, name, generation, rank, world_size, timeout))
        GroupRank(member, create, rank, world_size, owns_process).serve()


def take_seat(
    node: Node, leader: str, name: str, generation: int, rank: int, world_size: int, timeout: float
) -> BarrierMember:
    if check_int(rank, "rank") >= check_int(world_size, "world_size"):
        raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}")
    seat = member_name(rank, world_size)
    return BarrierMember(node, name, leader=leader, member=seat, generation=generation, type=str, timeout=timeout)


def launched_node(name: str, secret: str, log: str | os.PathLike[str] | None) -> Node:
    """The kernel tells each side of the other's death, so nothing else need mean it."""
    node = Node(name, secret=secret, log=log, timeouts=Timeouts(suspect=_YEAR_S, retire=_YEAR_S))
    node._host.liveness.heeds_hang_ups = False
    return node


def run_launched() -> None:
    briefing = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=GroupConfig)

    def create(rank: int, world_size: int, /, **arguments: Any) -> Commands:
        return pkgutil.resolve_name(briefing.create)(rank, world_size, **arguments)

    name = f"{briefing.group}-{os.environ['RANK']}"
    with (
        launched_node(name, briefing.secret, briefing.log) as node,
        suppress(WorkerError, BarrierError),  # the leader reports it
    ):
        serve_commands(create, leader=briefing.leader, name=briefing.group, node=node, timeout=briefing.timeout)


class GroupRank(Handle[RankData]):
    def __init__(self, member: BarrierMember, create: Create, rank: int, world_size: int, owns_process: bool) -> None:
        super().__init__(member._host, RANK)
        self._member = member
        self._create = create
        self._rank = rank
        self._world_size = world_size
        self._owns_process = owns_process
        self._commands: Commands = {}
        self._in_command = self._enrolled = False
        member._then = self._enrol  # at once, since the first command follows the release closely

    def leave(self, failure: Failure) -> None:
        with self._host.lock:
            self._member._give_up(failure)
            if self._enrolled:
                self._fail(failure)

    def serve(self) -> None:
        self._member.arrive()
        try:
            self._member.wait()
        except BarrierError as error:
            if error.failure.code != "not_a_member":
                raise
            why = f"{error.failure.message}: its world_size differs from this rank's"
            raise BarrierError(error.args[0], Failure(error.failure.code, why)) from None
        try:
            while run := self._next():
                conclusion = self._conclude(run)
                self._in_command = False
                self._submit(conclusion)
        except BaseException as error:
            self._in_command = False
            self._fail(Failure("raised", failure_from(error).message))
            raise
        if self._entity.failure is not None:
            raise WorkerError(f"the group of rank {self._rank}", self._entity.failure)

    def _enrol(self) -> None:
        seat = self._member._entity
        if seat.failure is None and seat.data.leader is not None:
            with suppress(BarrierError):  # `wait` raises it
                key, self._enrolled = self._member._data(), True
                if dismissed := self._host.engine.get(RANK, key):
                    self._key, self._entity = key, dismissed
                else:
                    self._begin(key, Enrol(seat.data.leader, self._rank))

    def _next(self) -> Run | None:
        self._host.waits.until(self, lambda: self._entity.state == BUSY or self._has_ended(), None)
        with self._host.lock:
            self._in_command = self._entity.state == BUSY
            return self._entity.data.run if self._in_command else None

    def _conclude(self, run: Run) -> Conclude:
        if run.name != CREATE and run.name not in self._commands:
            why = loggable(f"there is no command {run.name!r}; there are {', '.join(self._commands) or 'none'}")
            return Conclude(run.command, failure=RankFailure("unknown_command", why, self._host.peer))
        try:
            command = self._set_up if run.name == CREATE else self._commands[run.name]
            return Conclude(run.command, pack(command(**unpack(run.arguments, Any, "arguments")), "the result"))
        except Exception as error:
            return Conclude(run.command, failure=_described(error, self._host.peer))

    def _set_up(self, /, **arguments: Any) -> None:
        commands: Any = self._create(self._rank, self._world_size, **arguments)
        if not (hasattr(commands, "items") and all(isinstance(n, str) and callable(c) for n, c in commands.items())):
            raise TypeError(f"create must return a mapping from names to functions, not {commands!r:.100}")
        if awaitable := [name for name, command in commands.items() if inspect.iscoroutinefunction(command)]:
            raise TypeError(f"command {awaitable[0]!r} is an async def, and a rank only calls plain functions")
        self._commands = commands

    def _publish(self) -> None:
        super()._publish()
        if self._owns_process and self._in_command and self._has_ended():
            timer = threading.Timer(_STUCK_S, self._exit_if_stuck, [self._entity.failure])
            timer.daemon = True
            timer.start()

    def _exit_if_stuck(self, failure: Failure | None) -> None:
        """Nothing short of this frees a thread from a collective that cannot finish."""
        if self._in_command:
            why = failure.message if failure else "the group was closed"
            _logger.error("rank %d exits in the middle of a command: %s", self._rank, why)
            os._exit(1)


def _described(error: Exception, peer: str) -> RankFailure:
    assert error.__traceback__ is not None
    trace = traceback.TracebackException(type(error), error, error.__traceback__.tb_next)
    text = "".join(trace.format())[-_TRACEBACK_CHARACTERS:].encode(errors="backslashreplace").decode()
    return RankFailure("raised", loggable(trace), peer, loggable(type(error).__name__), text)


def _number(given: int | None, variable: str) -> int:
    if given is not None:
        return check_int(given, variable.lower())
    text = os.environ.get(variable, "")
    if not text.isdecimal():
        raise ValueError(f"{variable} is not set to a number: start this with torchrun, or pass {variable.lower()}=")
    return int(text)
