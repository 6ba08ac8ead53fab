"""The public handle on a group of ranks that run commands together."""

import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Self

from ...events.log.locations import is_url, open_log
from ...events.log.old_groups import drop_old_groups, new_group_name
from ...events.log.store import LogError
from ...fsm.group.barrier_leader import BARRIER_LEADER
from ...fsm.group.command import COMMAND
from ...fsm.group.group import GROUP
from ...fsm.group.protocol import CREATE
from ..core import Waiting, awaitable, blocking, check_timeout
from ..handles import AsyncClosable, check_id, check_int, check_seconds, check_type, pack
from ..node import Node
from ..services import BUILT_IN
from .barrier import MAX_MEMBERS
from .leader import TIMEOUT_S, GroupLeader, WorkerError
from .rank import LaunchConfig, launched_node

if TYPE_CHECKING:
    from .launcher import Launcher

GRACE_S = 5.0
_START = "the group's start"

Arguments = Mapping[str, Any] | None

_logger = logging.getLogger("kvratchet")


class WorkerGroup(AsyncClosable):
    """A group of ranks that all run each command, in the same order. `launch` and `adopt` make one.

    Any thread may use it. A command starts only when every rank has answered the one before, so it runs on all ranks or
    on none.
    """

    _launcher: "Launcher | None" = None

    def __init__(self, node: Node, leader: GroupLeader, world_size: int) -> None:
        self.world_size = world_size
        """The number of ranks."""
        self._node, self._host, self._leader = node, leader.host, leader

    @classmethod
    def launch(
        cls,
        create: str,
        *,
        world_size: int,
        arguments: Arguments = None,
        env: Mapping[str, str] | None = None,
        timeout: float = TIMEOUT_S,
        grace: float = GRACE_S,
        log: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Start the ranks as processes on this machine, which must run Linux, and wait until all are set up.

        This has no awaitable twin, so from a task, run it in a thread. Each group has its own name and secret, so two
        groups never meet. If this process is killed, the kernel kills the ranks.

        Each rank gets the variables `RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `LOCAL_WORLD_SIZE`, `GROUP_RANK`,
        `MASTER_ADDR`, and a `MASTER_PORT` of the group's own. Unless they are already set, `GLOO_SOCKET_IFNAME`,
        `NCCL_SOCKET_IFNAME` and `TP_SOCKET_IFNAME` are `lo`, and `OMP_NUM_THREADS` is 1 if there are several ranks.

        `MASTER_ADDR` is `127.0.0.1`, and a torch store that a rank serves listens only on the address that it is given.
        So no other host can reach the ranks, unless you set `MASTER_ADDR` and the three interfaces in `env`.

        Args:
            create: A function that each rank can import from this process's `sys.path`, as `"module:function"`. Each
                rank calls `create(rank, world_size, **arguments)`, which returns a dict of its commands by name.
            world_size: The number of ranks, up to 4,096.
            arguments: Keyword arguments for `create`, as plain data.
            env: More environment variables for the ranks. They override all of the above but the ranks and world sizes.
            timeout: The seconds that the whole start may take.
            grace: The seconds to wait for the other ranks after one has raised in a command. They may be stuck in a
                collective with it. `grace` must be above 0.
            log: One log for the leader and all ranks. A launch drops the records of old launched groups from it.
                It keeps every group that still runs. Of the ended groups it keeps the newest 200, or fewer if they
                fill 1 GB. The records of your own nodes stay, even under a name like `group-20261229`.

        Raises:
            WorkerError: A rank did not start, `create` raised, or the time ran out.
            OSError: This machine does not run Linux.
        """
        from .launcher import Launcher  # It needs Linux, and the rest of the library does not.

        if not (isinstance(create, str) and all(create.partition(":"))):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f'create names a function that the ranks can import, as "module:function", not {create!r}')
        size = _check_start(world_size, arguments)
        name, secret = new_group_name(), secrets.token_hex()
        with ExitStack() as on_error:
            node = on_error.enter_context(launched_node(name, secret, log))
            group = cls(node, GroupLeader(node, name, 0, size, timeout, grace), size)
            group._launcher = Launcher(size, env or {}, group._leader.note_exit)
            on_error.callback(group.close)
            log_path = None if log is None else os.fspath(log) if is_url(log) else os.path.abspath(log)
            if log_path is not None:
                _drop_old_groups(log_path)
            group._launcher.start(LaunchConfig(create, name, node.peer, secret, log_path, float(timeout)))
            group._create(arguments)
            on_error.pop_all()
        return group

    @classmethod
    def adopt(
        cls,
        node: Node,
        *,
        world_size: int,
        name: str = "group",
        generation: int = 0,
        arguments: Arguments = None,
        timeout: float = TIMEOUT_S,
        grace: float = GRACE_S,
    ) -> Self:
        """Form a group of ranks that something else has started, on any machine, and wait until all are set up.

        Each rank calls `serve_commands`. `world_size`, `arguments`, `timeout` and `grace` are as for `launch`. This
        has no awaitable twin, so from a task, run it in a thread.

        Args:
            node: The node that the ranks connect to.
            name: The name of the barrier at which the ranks meet the leader.
            generation: The generation of that barrier.

        Raises:
            WorkerError: A rank did not join, its `create` raised, or the time ran out.
        """
        size = _check_start(world_size, arguments)
        group = cls(node, GroupLeader(node, name, generation, size, timeout, grace), size)
        with ExitStack() as on_error:
            on_error.callback(group.close)
            group._create(arguments)
            on_error.pop_all()
        return group

    @blocking
    def call(
        self,
        command: str,
        arguments: Arguments = None,
        *,
        timeout: float = TIMEOUT_S,
        request: int | str | None = None,
        type: Any = Any,
    ) -> Waiting[list[Any]]:
        """Run a command on the main thread of every rank, and return the results in the order of the ranks.

        Args:
            command: The name of one of the functions that `create` returned.
            arguments: Its keyword arguments, as up to 8 MiB of plain data. They are logged, and so are the results.
            timeout: The seconds from this call until every rank must have answered.
            request: A label by which `kvratchet story` finds the command.
            type: The type to read each result as.

        Raises:
            WorkerError: A rank raised, ran out of time or was lost, or the group is closed.
            ValueError: A result is not of that `type`, or the arguments are too large.
            LogError: The leader's log cannot be written.
            RuntimeError: The leader's node stopped during the call, as it may after Ctrl-C.
        """
        name = check_id(command, "a command's name")
        label = None if request is None else check_id(request, "request")
        if type is not Any:
            check_type(type)
        packed, what = _pack_arguments(arguments), f"command {name!r}"
        with self._host.lock:
            self._leader.check_alive(what)
            self._host.check_usable()
            pending = self._leader.issue(name, packed, check_seconds(timeout, "timeout"), label, what)
        return (yield from self._leader.results_of(pending, type))

    call_async = awaitable(call)
    """The awaitable twin of `call`."""

    def close(self, timeout: float | None = 5) -> None:
        """Fail the calls that are under way, and dismiss the ranks. Launched ranks are gone when this returns.

        Args:
            timeout: The seconds that an idle rank has to leave. A launched rank that is busy is killed at once.
        """
        if self._launcher is None:
            self._leader.close(timeout)
        elif not self._host.is_forked_copy:  # In a forked child, the ranks are the parent's.
            self._launcher.stop(timeout=check_timeout(timeout), at_once=self._leader.disband())
            self._node.close()

    def _create(self, arguments: Arguments) -> None:
        self._leader.wait_formed(_START)
        try:
            self._leader.run_at_start(CREATE, _pack_arguments(arguments), _START)
        except WorkerError as error:
            if self._launcher is None:  # Pass the cause on, so that the processes of adopted ranks fail too.
                self._leader.disband(error.failure)
            raise


def _drop_old_groups(location: str) -> None:
    try:
        with closing(open_log(location, "write")) as log:
            drop_old_groups(
                log, {machine.name for machine in BUILT_IN}, {BARRIER_LEADER.name, GROUP.name, COMMAND.name}
            )
    except LogError as error:
        _logger.warning("the records of earlier groups stay: %s", error)


def _check_start(world_size: int, arguments: Arguments) -> int:
    _pack_arguments(arguments)
    return check_world_size(world_size)


def check_world_size(world_size: int) -> int:
    if (size := check_int(world_size, "world_size", minimum=1)) > MAX_MEMBERS:
        raise ValueError(f"world_size is at most {MAX_MEMBERS:,}, not {size:,}")
    return size


def _pack_arguments(arguments: Any) -> bytes:
    try:
        keywords: dict[str, Any] = {} if arguments is None else dict(**arguments)
    except TypeError:
        raise TypeError(f"arguments is a mapping from names to values, not {arguments!r:.100}") from None
    return pack(keywords, "arguments")
