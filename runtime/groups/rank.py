"""A rank's side of a group: it joins, then runs commands on the caller's thread until it is dismissed."""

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
from ...fsm.group.barrier_member import Refrain
from ...fsm.group.protocol import CREATE, RankFailure, Run, member_name
from ...fsm.group.rank import BUSY, RANK, Conclude, Enrol, RankData
from ...fsm.peer.liveness import Timeouts
from ..handles import EntityHandle, check_int, check_listens, host_of, impl_of, pack, unpack
from ..node import Node
from .barrier import BarrierError, BarrierMember
from .leader import TIMEOUT_S, WorkerError
from .service import GroupService

Commands = Mapping[str, Callable[..., object]]
Create = Callable[..., Commands]

_YEAR_S = 365 * 86_400.0
_ADOPTED_TIMEOUTS = Timeouts(suspect=60.0, retire=60.0)
_STUCK_S = 1.0
_TRACEBACK_CHARACTERS = 2**16

_logger = logging.getLogger("kvratchet")


class LaunchConfig(Value):
    """The settings of a launched rank. They come on standard input, where no other user can see the secret."""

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
    """Join a group that `WorkerGroup.adopt` forms, and run its commands on this thread until it is closed.

    If you pass `node`, `rank` and `world_size`, it also runs in a simulated world.

    Args:
        create: Called as `create(rank, world_size, **arguments)`. It returns a dict of the rank's commands by name.
            Each is a plain function, and not an `async def`.
        leader: The address of the leader's node, or its name if `node` has discovery.
        name: The same as the leader's.
        generation: The same as the leader's.
        node: The node to use. The default one listens on loopback, so pass your own on another host than the leader's.
        rank: This rank's number, by default `RANK` from the environment. With the default, if the group ends in the
            middle of a command that is still running a second later, the process exits with status 1. Nothing else
            frees a thread from a collective.
        world_size: The number of ranks, by default `WORLD_SIZE` from the environment.
        timeout: The seconds for which it looks for its leader.

    Raises:
        BarrierError: It could not join the group.
        WorkerError: The group has failed.
    """
    if not callable(create):
        raise TypeError(f"create is a function, not {create!r}")
    owns_process = rank is None
    rank, world_size = _number(rank, "RANK"), _number(world_size, "WORLD_SIZE")
    with ExitStack() as stack:
        node = node or stack.enter_context(Node(f"{name}-{rank}", timeouts=_ADOPTED_TIMEOUTS))
        member = stack.enter_context(join_barrier(node, leader, name, generation, rank, world_size, timeout))
        GroupRank(member, create, rank, world_size, owns_process).serve()


def join_barrier(
    node: Node, leader: str, name: str, generation: int, rank: int, world_size: int, timeout: float
) -> BarrierMember:
    if check_int(rank, "rank") >= check_int(world_size, "world_size"):
        raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}")
    member = member_name(rank, world_size)
    return BarrierMember(node, name, leader=leader, member=member, generation=generation, type=str, timeout=timeout)


def launched_node(name: str, secret: str, log: str | os.PathLike[str] | None) -> Node:
    """Make a node for a launched group. The kernel reports each death there, so silence and hang-ups are ignored."""
    node = Node(name, secret=secret, log=log, timeouts=Timeouts(suspect=_YEAR_S, retire=_YEAR_S))
    check_listens(host_of(node)).liveness.reacts_to_hang_ups = False
    return node


def run_launched() -> None:
    """Serve commands as a launched rank, with the settings that the leader has written to standard input."""
    config = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=LaunchConfig)

    def create(rank: int, world_size: int, /, **arguments: Any) -> Commands:
        return pkgutil.resolve_name(config.create)(rank, world_size, **arguments)

    name = f"{config.group}-{os.environ['RANK']}"
    with (
        launched_node(name, config.secret, config.log) as node,
        suppress(WorkerError, BarrierError),  # The leader reports these.
    ):
        serve_commands(create, leader=config.leader, name=config.group, node=node, timeout=config.timeout)


class GroupRank(EntityHandle[RankData]):
    """One rank of a group. It passes the barrier, and then runs commands on the thread that calls `serve`."""

    def __init__(self, member: BarrierMember, create: Create, rank: int, world_size: int, owns_process: bool) -> None:
        self._barrier = impl_of(member)
        super().__init__(self._barrier.host, self._barrier.host.service(GroupService), RANK)
        self._member = member
        self._create = create
        self._rank = rank
        self._world_size = world_size
        self._owns_process = owns_process
        self._commands: Commands = {}
        self._in_command = self._has_joined = False
        self._barrier.on_end = self._join  # The first command follows the release at once, so this cannot wait.

    def leave(self, failure: Failure) -> None:
        with self.host.lock:
            self._barrier.submit(Refrain(failure))
            if self._has_joined:
                self.fail(failure)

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
            while run := self._next_command():
                conclusion = self._run(run)
                self._in_command = False
                self.submit(conclusion)
        except BaseException as error:
            self._in_command = False
            self.fail(Failure("raised", failure_from(error).message))
            raise
        if self.entity.failure is not None:
            raise WorkerError(f"the group of rank {self._rank}", self.entity.failure)

    def _join(self) -> None:
        """Open the rank's entity under the group's key, which is the data that the barrier has brought."""
        member = self._barrier.entity
        if member.failure is None and member.data.leader is not None:
            with suppress(ValueError):  # The barrier's `wait` reports data that is not a key.
                key, self._has_joined = unpack(member.data.answer, str, "the leader's data"), True
                if dismissed := self.host.engine.get(RANK, key):
                    self.key, self.entity = key, dismissed
                else:
                    self.begin(key, Enrol(member.data.leader, self._rank))

    def _next_command(self) -> Run | None:
        self.host.waits.wait(self, lambda: self.entity.state == BUSY or self.has_ended(), None)
        with self.host.lock:
            self._in_command = self.entity.state == BUSY
            return self.entity.data.run if self._in_command else None

    def _run(self, run: Run) -> Conclude:
        if run.name != CREATE and run.name not in self._commands:
            why = loggable(f"there is no command {run.name!r}; there are {', '.join(self._commands) or 'none'}")
            return Conclude(run.command, failure=RankFailure("unknown_command", why, self.host.peer))
        try:
            command = self._set_up if run.name == CREATE else self._commands[run.name]
            return Conclude(run.command, pack(command(**unpack(run.arguments, Any, "arguments")), "the result"))
        except Exception as error:
            return Conclude(run.command, failure=_described(error, self.host.peer))

    def _set_up(self, /, **arguments: Any) -> None:
        commands: Any = self._create(self._rank, self._world_size, **arguments)
        if not (hasattr(commands, "items") and all(isinstance(n, str) and callable(c) for n, c in commands.items())):
            raise TypeError(f"create must return a mapping from names to functions, not {commands!r:.100}")
        if awaitable := [name for name, command in commands.items() if inspect.iscoroutinefunction(command)]:
            raise TypeError(f"command {awaitable[0]!r} is an async def, and a rank only calls plain functions")
        self._commands = commands

    def refresh(self) -> None:
        super().refresh()
        if self._owns_process and self._in_command and self.has_ended():
            timer = threading.Timer(_STUCK_S, self._exit_if_stuck, [self.entity.failure])
            timer.daemon = True
            timer.start()

    def _exit_if_stuck(self, failure: Failure | None) -> None:
        """End the process, since nothing else frees a thread from a collective that cannot finish."""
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
