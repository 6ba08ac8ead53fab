"""Ranks that run a leader's commands together."""

# pyright: reportPrivateUsage=false

import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ...events.log.locations import is_url, open_log
from ...events.log.old_groups import drop_old_groups, new_group_name
from ...events.log.store import LogError
from ...fsm.group.barrier_leader import BARRIER_LEADER
from ...fsm.group.command import COMMAND
from ...fsm.group.group import GROUP
from ...fsm.group.protocol import CREATE
from ..core.waits import check_timeout
from ..handles.closing import AsyncClosable
from ..handles.validation import check_id, check_int, check_seconds
from ..handles.values import check_type, pack, unpack
from ..node import Node
from ..services import BUILT_IN
from .barrier import MAX_MEMBERS
from .leader import TIMEOUT_S, GroupLeader, PendingCommand, WorkerError
from .rank import GroupConfig, launched_node

if TYPE_CHECKING:
    from .launcher import Launcher

GRACE_S = 5.0
_START = "the group's start"

Arguments = Mapping[str, Any] | None

_logger = logging.getLogger("kvratchet")


class WorkerGroup(AsyncClosable):
    """Made by `launch` or `adopt`. Any thread may use it."""

    _launcher: "Launcher | None" = None

    def __init__(self, node: Node, commander: GroupLeader, world_size: int) -> None:
        self.world_size = world_size
        self._node = node
        self._commander = commander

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
        """Starts the ranks here, and returns once `create(rank, world_size, **arguments)` has on all of them.

        `create` is "module:function", and returns a mapping from the commands' names to functions.
        """
        from .launcher import Launcher  # needs Linux

        if not (isinstance(create, str) and all(create.partition(":"))):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f'create names a function that the ranks can import, as "module:function", not {create!r}')
        size = _check_start(world_size, arguments, timeout, grace)
        name, secret = new_group_name(), secrets.token_hex()
        with ExitStack() as on_error:
            node = on_error.enter_context(launched_node(name, secret, log))
            group = cls(node, GroupLeader(node, name, 0, size, timeout, grace), size)
            group._launcher = Launcher(size, env or {}, group._commander.exited)
            on_error.callback(group.close)
            log_path = None if log is None else os.fspath(log) if is_url(log) else os.path.abspath(log)
            if log_path is not None:
                _drop_old_groups(log_path)
            group._launcher.start(GroupConfig(create, name, node.peer, secret, log_path, timeout))
            group._create(arguments, timeout)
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
        """As `launch`, for ranks that something else started, and that call `serve_commands`."""
        size = _check_start(world_size, arguments, timeout, grace)
        group = cls(node, GroupLeader(node, name, generation, size, timeout, grace), size)
        with ExitStack() as on_error:
            on_error.callback(group.close)
            group._create(arguments, timeout)
            on_error.pop_all()
        return group

    def call(
        self,
        command: str,
        arguments: Arguments = None,
        *,
        timeout: float = TIMEOUT_S,
        request: int | str | None = None,
        type: Any = Any,
    ) -> list[Any]:
        """Runs `command(**arguments)` on every rank, and returns the results by rank, each read as `type`."""
        return self._results(self._wait(self._issue(command, arguments, timeout, request, type)), type)

    async def call_async(
        self,
        command: str,
        arguments: Arguments = None,
        *,
        timeout: float = TIMEOUT_S,
        request: int | str | None = None,
        type: Any = Any,
    ) -> list[Any]:
        pending = self._issue(command, arguments, timeout, request, type)
        try:
            await self._node._host.waits.until_async(pending, pending.has_ended, None)
        finally:
            self._commander.forsake(pending)
        return self._results(pending, type)

    def close(self, timeout: float | None = 5) -> None:
        """Fails the calls under way and dismisses the ranks. Launched ones are gone when it returns."""
        if self._node._host.is_inherited:  # The ranks are the parent's.
            return
        limit_s, busy = check_timeout(timeout), self._commander.disband()
        if self._launcher is None:
            self._commander.wait_disbanded(timeout)
        else:
            self._launcher.stop(at_once=busy, timeout=limit_s)
            self._node.close()

    async def aclose(self, timeout: float | None = 5) -> None:
        await self._node._host.driver.in_thread(partial(self.close, timeout))

    def _create(self, arguments: Arguments, timeout: float) -> None:
        due_at = self._node.now() + timeout
        self._commander.wait_formed(_START)
        try:
            self._set_up(CREATE, arguments, _START, due_at)
        except WorkerError as error:
            if self._launcher is None:  # so that their processes fail too
                self._commander.disband(error.failure)
            raise

    def _set_up(self, command: str, arguments: Arguments, what: str, due_at: float, type: Any = Any) -> list[Any]:
        left_s = max(0.0, due_at - self._node.now())
        pending = self._commander.issue(command, _pack_arguments(arguments), left_s, None, what)
        return self._results(self._wait(pending), type)

    def _issue(self, command: str, arguments: Arguments, timeout: float, request: object, type: Any) -> PendingCommand:
        name = check_id(command, "a command's name")
        label = None if request is None else check_id(request, "request")
        if type is not Any:
            check_type(type)
        packed = _pack_arguments(arguments)
        what = f"command {name!r}"
        with self._node._host.lock:
            self._commander.check_alive(what)
            self._node._host.check_usable()
            return self._commander.issue(name, packed, check_seconds(timeout, "timeout"), label, what)

    def _wait(self, pending: PendingCommand) -> PendingCommand:
        try:
            self._node._host.waits.until(pending, pending.has_ended, None)
        finally:
            self._commander.forsake(pending)
        return pending

    def _results(self, pending: PendingCommand, type: Any) -> list[Any]:
        if pending.outcome is None:
            raise RuntimeError(f"{pending.what} was cut short, since node {self._node.name} has stopped")
        if isinstance(pending.outcome, WorkerError):
            raise pending.outcome
        return [unpack(result, type, f"rank {rank}'s result") for rank, result in enumerate(pending.outcome)]


def _drop_old_groups(location: str) -> None:
    try:
        with closing(open_log(location, "write")) as log:
            drop_old_groups(
                log, {machine.name for machine in BUILT_IN}, {BARRIER_LEADER.name, GROUP.name, COMMAND.name}
            )
    except LogError as error:
        _logger.warning("the records of earlier groups stay: %s", error)


def _check_start(world_size: int, arguments: Arguments, timeout: float, grace: float) -> int:
    check_seconds(timeout, "timeout")
    check_seconds(grace, "grace")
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
