"""A barrier's two sides, as users hold them."""

# pyright: reportPrivateUsage=false

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from types import TracebackType
from typing import Any, Generic, TypeVar

from ...events.errors import KvratchetError
from ...events.event import Failure
from ...events.peers import check_name, name_of
from ...events.text import failure_from, loggable
from ...fsm.group.barrier_leader import BARRIER_LEADER, MET, RELEASED, BarrierLeaderData, Lead, Release
from ...fsm.group.barrier_member import BARRIER_MEMBER, PASSED, Arrive, Attend, BarrierMemberData, Refrain
from ...fsm.group.barrier_protocol import Opened, Progress, barrier_id
from ...fsm.machine import Machine
from ...fsm.table import D
from ..handles.closing import Closable
from ..handles.handle import Handle
from ..handles.validation import check_id, check_int, check_seconds
from ..handles.values import check_type, pack, unpack
from ..node import Node, host_of

MAX_MEMBERS = 4096
TIMEOUT_S = 120.0

T = TypeVar("T")


class BarrierError(KvratchetError, RuntimeError):
    """`missing` names the members that were lost or had not arrived, where the leader could tell."""

    def __init__(self, barrier: str, failure: Failure, missing: tuple[str, ...] = ()) -> None:
        super().__init__(barrier, failure, missing)
        self.failure = failure
        self.missing = missing

    def __str__(self) -> str:
        missing = f"; missing: {', '.join(self.missing)}" if self.missing else ""
        return f"barrier {self.args[0]} failed: {self.failure.message}{missing}"


class _Side(Handle[D], Closable, Generic[D, T]):
    def __init__(self, node: Node, machine: Machine[D], name: str, generation: int, type: Any) -> None:
        super().__init__(host_of(node), machine)
        self._id = barrier_id(check_name(name, "a barrier"), check_int(generation, "generation"))
        self._type = check_type(type)
        self._then: Callable[[], None] | None = None
        """Called once, with the lock held, when it has ended either way."""

    def ready(self) -> bool:
        """Whether `wait` would return at once. Raises `BarrierError` if the barrier has failed."""
        self._host.driver.note_poll()
        with self._host.lock:
            self._check()
            return self._is_ready()

    def wait(self, timeout: float | None = None) -> T:
        """Raises `BarrierError`, or `TimeoutError`, which changes nothing."""
        return self._outcome(self._host.waits.until(self, self._is_decided, timeout), timeout)

    async def wait_async(self, timeout: float | None = None) -> T:
        return self._outcome(await self._host.waits.until_async(self, self._is_decided, timeout), timeout)

    def progress(self, note: str = "") -> None:
        """Says that this side is slow and not stuck, which starts its timeout again."""
        self._submit(Progress(loggable(note)))

    def fail(self, reason: object) -> None:
        """Fails the barrier for everyone, unless it is over."""
        self._give_up(Failure("aborted", loggable(reason)))

    def close(self) -> None:
        self.fail("it was closed unfinished")

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._give_up(Failure("aborted", failure_from(error).message))
        self.close()

    def _new_key(self) -> str:
        return f"{self._id}/{next(self._host.serials)}"

    def _is_decided(self) -> bool:
        return self._is_ready() or self._has_ended()

    def _check(self) -> None:
        if self._entity.failure is not None:
            raise BarrierError(self._id, self._entity.failure, self._missing())

    def _outcome(self, in_time: bool, timeout: float | None) -> T:
        self._check()
        if not in_time:
            self._host.check_open()
            waits_for = self._machine.states[self._entity.state].waits_for
            raise TimeoutError(f"after {timeout} s, barrier {self._id} still waits for {waits_for}")
        return self._data()

    def _publish(self) -> None:
        super()._publish()
        if self._then is not None and self._has_ended():
            then, self._then = self._then, None
            then()

    @abstractmethod
    def _is_ready(self) -> bool: ...

    @abstractmethod
    def _data(self) -> T: ...

    @abstractmethod
    def _missing(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _give_up(self, failure: Failure) -> None: ...


class BarrierLeader(_Side[BarrierLeaderData, dict[str, Any]]):
    """Opens a barrier. `wait` returns each member's data, read as `type`, and `release` answers them all."""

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
        self._doors = node._switchboard.doors
        self._released = False
        self._checked = type is Any
        self._withheld: Release | None = None
        """An early release, until the members' data has been read as `type`."""
        with self._host.lock:
            self._host.check_open()
            if self._doors.is_taken(self._id):
                raise ValueError(f"barrier {self._id} is already open on this node")
            self._opened = Opened(self._new_key(), lead.patience_s)
            self._begin(self._opened.barrier, lead)
            self._doors.open(self._id, self._opened)
            self._host.settle(self._host.now())

    def release(self, data: object = None) -> None:
        """Lets the members pass with `data`, as soon as all have arrived."""
        release = Release(pack(data, "the leader's data"))
        with self._host.lock:
            self._check()
            if self._released:
                raise RuntimeError(f"barrier {self._id} has already been released")
            self._released = True
            if self._checked:
                self._submit(release)
                return
            self._withheld, met = release, self._entity.state == MET
        if met:
            self._data()

    def close(self) -> None:
        """Members that come from now on wait for the next opening."""
        with self._host.lock:
            super().close()
            self._doors.shut(self._id, self._opened)

    def _is_ready(self) -> bool:
        return self._entity.state in (MET, RELEASED) and self._withheld is None

    def _publish(self) -> None:
        if self._entity.state == RELEASED:  # whoever comes now belongs to the next start
            self._doors.shut(self._id, self._opened)
        elif self._entity.state == MET and self._withheld is not None:
            self._host.driver.run_in_background(self._check_and_release)  # reading may run the user's code
        super()._publish()

    def _check_and_release(self) -> None:
        with suppress(BarrierError):  # `wait` raises it
            self._data()

    def _data(self) -> dict[str, Any]:
        seats = self._entity.data.seats
        try:
            data = {seat.member: unpack(seat.data or b"", self._type, f"{seat.member}'s data") for seat in seats}
        except ValueError as error:
            failure = Failure("bad_data", loggable(error))
            self._fail(failure)
            raise BarrierError(self._id, failure) from None
        with self._host.lock:
            release, self._withheld, self._checked = self._withheld, None, True
            if release is not None:
                self._submit(release)
        return data

    def _missing(self) -> tuple[str, ...]:
        return self._entity.data.missing()

    def _give_up(self, failure: Failure) -> None:
        self._fail(Failure(failure.code, f"its leader gave up: {failure.message}", self._host.peer))


class BarrierMember(_Side[BarrierMemberData, Any]):
    """Joins a barrier, by default under its node's name. `wait` returns the leader's data, read as `type`."""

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
        node._switchboard.finder.check(leader, "leader")
        member = name_of(node.peer) if member is None else check_id(member, "a member's name")
        attend = Attend(self._id, member, leader, check_seconds(timeout, "timeout"))
        self._arrived = False
        with self._host.lock:
            self._host.check_open()
            self._begin(self._new_key(), attend)

    def arrive(self, data: object = None) -> None:
        arrive = Arrive(pack(data, "a member's data"))
        with self._host.lock:
            self._check()
            if self._arrived:
                raise RuntimeError(f"this member has already arrived at barrier {self._id}")
            self._arrived = True
            self._submit(arrive)

    def _is_ready(self) -> bool:
        return self._entity.state == PASSED

    def _data(self) -> Any:
        try:
            return unpack(self._entity.data.answer, self._type, "the leader's data")
        except ValueError as error:
            raise BarrierError(self._id, Failure("bad_data", loggable(error))) from None

    def _missing(self) -> tuple[str, ...]:
        return self._entity.data.missing

    def _give_up(self, failure: Failure) -> None:
        self._submit(Refrain(failure))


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
