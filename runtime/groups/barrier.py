"""The two sides of a barrier, as users hold them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from types import TracebackType
from typing import Any, Generic, TypeVar

from ...events import Failure, KvratchetError
from ...events.peers import check_name, name_of
from ...events.text import failure_from, loggable
from ...fsm.group.barrier_leader import BARRIER_LEADER, MET, RELEASED, BarrierLeaderData, Lead, Release
from ...fsm.group.barrier_member import BARRIER_MEMBER, PASSED, Arrive, Attend, BarrierMemberData, Refrain
from ...fsm.group.barrier_protocol import Opened, Progress, barrier_id
from ...fsm.machine import Machine
from ...fsm.table import D
from ..core import Waiting, awaitable, blocking
from ..handles import (
    Closable,
    EntityHandle,
    Handle,
    check_id,
    check_int,
    check_listens,
    check_seconds,
    check_type,
    host_of,
    pack,
    unpack,
)
from ..node import Node
from .service import GroupService

MAX_MEMBERS = 4096
TIMEOUT_S = 120.0

T = TypeVar("T")


class BarrierError(KvratchetError, RuntimeError):
    """A barrier has failed."""

    def __init__(self, barrier: str, failure: Failure, missing: tuple[str, ...] = ()) -> None:
        super().__init__(barrier, failure, missing)
        self.failure = failure
        """The first cause."""
        self.missing = missing
        """The members that were lost or had not arrived. A member that has lost its leader cannot know them."""

    def __str__(self) -> str:
        return f"barrier {self.args[0]} failed: {self.failure.message}{_list_missing(self.missing)}"


class _BarrierSide(Handle[EntityHandle[D]], Closable, Generic[D, T]):
    """The calls that a barrier's leader and its members share. `wait` returns a `T`."""

    def __init__(self, node: Node, machine: Machine[D], name: str, generation: int, type: Any) -> None:
        self._host = check_listens(host_of(node))
        self._service = self._host.service(GroupService)
        self._impl = EntityHandle(self._host, self._service, machine)
        self._id = barrier_id(check_name(name, "a barrier"), check_int(generation, "generation"))
        self._type = check_type(type)

    def ready(self) -> bool:
        """Return whether `wait` would return at once.

        Raises:
            BarrierError: The barrier has failed.
        """
        self._host.driver.note_poll()
        with self._host.lock:
            self._raise_if_failed()
            return self._is_ready()

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[T]:
        """Wait for the other side, and return its data, read as `type`.

        The leader waits until all members have arrived, and gets a dict of their data by name. A member waits until
        all have arrived and the leader has released them, and gets the leader's data.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            BarrierError: The barrier has failed.
            TimeoutError: The time ran out. The barrier goes on.
        """
        side = self._impl
        in_time = yield self._host.until(side, lambda: self._is_ready() or side.has_ended(), timeout)
        self._raise_if_failed()
        if not in_time:
            self._host.check_open()
            waits_for = side.machine.states[side.entity.state].waits_for + _list_missing(self._missing())
            raise TimeoutError(f"after {timeout} s, barrier {self._id} still waits for {waits_for}")
        return self._read_data()

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    def progress(self, note: str = "") -> None:
        """Report that this side is slow and not stuck, which restarts its time limit.

        For a member that has found its leader, that limit is the leader's `timeout`. Otherwise it is this side's own.

        Args:
            note: What it is doing, for the log.
        """
        self._impl.submit(Progress(loggable(note)))

    def fail(self, reason: object) -> None:
        """Fail the barrier for everyone with the code `aborted`, unless it is over.

        A member that comes late is told of the failure, until the leader closes the barrier.

        Args:
            reason: The message of the failure.
        """
        self._abort(Failure("aborted", loggable(reason)))

    def close(self) -> None:
        """Fail the barrier for everyone, unless it is over."""
        self.fail("it was closed unfinished")

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._abort(Failure("aborted", failure_from(error).message))
        self.close()

    def _new_key(self) -> str:
        return f"{self._id}/{next(self._host.serials)}"

    def _raise_if_failed(self) -> None:
        if self._impl.entity.failure is not None:
            raise BarrierError(self._id, self._impl.entity.failure, self._missing())

    @abstractmethod
    def _is_ready(self) -> bool: ...

    @abstractmethod
    def _read_data(self) -> T: ...

    @abstractmethod
    def _missing(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _abort(self, failure: Failure) -> None: ...


class BarrierLeader(_BarrierSide[BarrierLeaderData, dict[str, Any]]):
    """The leader of a barrier. It collects data from every member with `wait`, and answers them all with `release`.

    An exception in its `with` block fails the barrier for everyone.

    Args:
        node: The node that the members connect to.
        name: Names the barrier. The members must use the same.
        members: The names of 1 to 4,096 members. They are compared as text.
        generation: The members must use the same. Raise it when processes of an earlier start may still be alive.
        type: The type to read each member's data as. Data of another type fails the barrier with `bad_data`.
        timeout: The seconds that the members have to join, that each may then go without progress, and that the
            leader may take to release them.

    Raises:
        ValueError: This barrier is already open on the node.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        members: Iterable[int | str],
        *,
        generation: int = 0,
        type: Any = Any,
        timeout: float = TIMEOUT_S,
    ) -> None:
        super().__init__(node, BARRIER_LEADER, name, generation, type)
        lead = Lead(_member_names(members), check_seconds(timeout, "timeout"))
        self._is_released = False
        self._is_data_checked = type is Any
        self._early_release: Release | None = None
        """A release that is held back until the members' data has been read as `type`."""
        self._impl.on_refresh = self._refresh
        with self._host.lock:
            self._host.check_open()
            if self._service.is_barrier_open(self._id):
                raise ValueError(f"barrier {self._id} is already open on this node")
            self._opened = Opened(self._new_key(), lead.patience_s)
            self._impl.begin(self._opened.barrier, lead)
            self._service.open_barrier(self._id, self._opened)
            self._host.driver.flush_sends()

    def release(self, data: object = None) -> None:
        """Let the members pass. You may call it early: they pass only once all have arrived.

        A member that comes after they have passed waits for the barrier's next opening.

        Args:
            data: What each member's `wait` returns. It is up to 8 MiB of what msgspec can encode, and it is logged.

        Raises:
            BarrierError: The barrier has failed.
            RuntimeError: It has already been released.
            TypeError: The data cannot be encoded.
        """
        release = Release(pack(data, "the leader's data"))
        with self._host.lock:
            self._raise_if_failed()
            if self._is_released:
                raise RuntimeError(f"barrier {self._id} has already been released")
            self._is_released = True
            if self._is_data_checked:
                self._impl.submit(release)
                return
            self._early_release, have_all_arrived = release, self._impl.entity.state == MET
        if have_all_arrived:
            self._read_data()

    def close(self) -> None:
        """Fail the barrier for everyone, unless it is over. Members that come later wait for its next opening."""
        with self._host.lock:
            super().close()
            self._service.close_barrier(self._id, self._opened)

    def _is_ready(self) -> bool:
        return self._impl.entity.state in (MET, RELEASED) and self._early_release is None

    def _refresh(self) -> None:
        if self._impl.entity.state == RELEASED:  # Whoever comes now belongs to the next start.
            self._service.close_barrier(self._id, self._opened)
        elif self._impl.entity.state == MET and self._early_release is not None:
            # Decoding may run the user's code, which must not happen under the lock.
            self._host.driver.run_in_background(self._check_and_release)

    def _check_and_release(self) -> None:
        with suppress(BarrierError):  # `wait` raises it.
            self._read_data()

    def _read_data(self) -> dict[str, Any]:
        """Decode the members' data. If all of it fits `type`, send a release that was held back."""
        slots = self._impl.entity.data.seats
        try:
            data = {slot.member: unpack(slot.data or b"", self._type, f"{slot.member}'s data") for slot in slots}
        except ValueError as error:
            self._impl.fail(failure := Failure("bad_data", loggable(error)))
            raise BarrierError(self._id, failure) from None
        with self._host.lock:
            release, self._early_release, self._is_data_checked = self._early_release, None, True
            if release is not None:
                self._impl.submit(release)
        return data

    def _missing(self) -> tuple[str, ...]:
        return self._impl.entity.data.missing()

    def _abort(self, failure: Failure) -> None:
        self._impl.fail(Failure(failure.code, f"its leader gave up: {failure.message}", self._host.peer))


class BarrierMember(_BarrierSide[BarrierMemberData, Any]):
    """A member of a barrier. It sends its data with `arrive`, and gets the leader's from `wait`.

    It may be made before the leader is. An exception in its `with` block fails the barrier for everyone.

    Args:
        node: The node to live on.
        name: The name of the barrier.
        leader: The address of the leader's node, or its name if this node has discovery.
        member: This member's name in the leader's list. By default it is the node's name, followed by `:RANK` on a node
            with several ranks.
        generation: The same as the leader's.
        type: The type to read the leader's data as. Data of another type fails this member with `bad_data`.
        timeout: The seconds for which it looks for its leader.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        *,
        leader: str,
        member: int | str | None = None,
        generation: int = 0,
        type: Any = Any,
        timeout: float = TIMEOUT_S,
    ) -> None:
        super().__init__(node, BARRIER_MEMBER, name, generation, type)
        self._service.messenger.names.check_target(leader, "leader")
        member = name_of(node.peer) if member is None else check_id(member, "a member's name")
        attend = Attend(self._id, member, leader, check_seconds(timeout, "timeout"))
        self._has_arrived = False
        with self._host.lock:
            self._host.check_open()
            self._impl.begin(self._new_key(), attend)

    def arrive(self, data: object = None) -> None:
        """Tell the leader that this member is ready. This does not wait.

        Args:
            data: What the leader's `wait` returns for this member. It is up to 8 MiB of what msgspec can encode, and it
                is logged.

        Raises:
            BarrierError: The barrier has failed.
            RuntimeError: This member has already arrived.
            TypeError: The data cannot be encoded.
        """
        arrive = Arrive(pack(data, "a member's data"))
        with self._host.lock:
            self._raise_if_failed()
            if self._has_arrived:
                raise RuntimeError(f"this member has already arrived at barrier {self._id}")
            self._has_arrived = True
            self._impl.submit(arrive)

    def _is_ready(self) -> bool:
        return self._impl.entity.state == PASSED

    def _read_data(self) -> Any:
        try:
            return unpack(self._impl.entity.data.answer, self._type, "the leader's data")
        except ValueError as error:
            raise BarrierError(self._id, Failure("bad_data", loggable(error))) from None

    def _missing(self) -> tuple[str, ...]:
        return self._impl.entity.data.missing

    def _abort(self, failure: Failure) -> None:
        self._impl.submit(Refrain(failure))


def _list_missing(members: tuple[str, ...]) -> str:
    return f"; missing: {', '.join(members)}" if members else ""


def _member_names(members: Iterable[int | str]) -> tuple[str, ...]:
    if isinstance(members, str | int):
        raise TypeError(f"members is a list of names, not {members!r}")
    names = tuple(check_id(member, "a member's name") for member in islice(members, MAX_MEMBERS + 1))
    if not 0 < len(names) <= MAX_MEMBERS:
        raise ValueError(f"a barrier has 1 to {MAX_MEMBERS:,} members")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ValueError(f"members names {name!r} more than once")
    return names
