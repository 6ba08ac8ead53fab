"""One rank's part in `Node.agree`.

In each round, every rank reports the rooms that have changed on it, and an all-gather gives each rank all of the
reports. Each then merges them in the same way, and fails its own side of any room that has failed on another rank.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ...events.codec import encode
from ...events.event import Failure
from ...events.peers import node_name_of
from ...fsm.room.protocol import MAX_TOMBSTONES, TOMBSTONE_S, deadlines_of, split_room_key
from ...fsm.room.sharding import RankLayout
from ...fsm.room.status import Status
from ...fsm.room.status_merger import RankReport, RoomReport, RoomSide, StatusMerger
from ..core import Host
from ..handles import impl_of
from .room import Room
from .room_impl import RoomImpl

AllGather = Callable[[bytes], Iterable[bytes]]

_decode_report = msgspec.msgpack.Decoder(RankReport).decode
_RANK_RESTARTED = Failure("aborted", "a rank was restarted")


class Agreement(NamedTuple):
    """The state of one room on which all ranks agree. Only `room` differs between the ranks."""

    id: int | str
    """The room's id."""
    attempt: int
    """The room's attempt."""
    side: Literal["sender", "receiver"]
    """Which side of the room this node is: `"sender"` or `"receiver"`."""
    status: Status
    """`FAILED` if the room has failed on any rank, and otherwise the lowest status that it has on any.

    A rank that has not opened the room counts as `BOOTSTRAPPING`. An agreed `SUCCESS` or `FAILED` is final.
    """
    releasable: bool
    """Whether the room is releasable on every rank, which is always so with `SUCCESS`.

    If it is, this is the room's last agreement. Until then, the room's id and attempt cannot be opened again.
    """
    failure: Failure | None
    """The cause from the lowest rank that had one, or None. The room fails with it on the other ranks too."""
    room: Room | None
    """This rank's handle, or None on a rank that has not opened the room."""


class RankAgreement:
    """Runs the rounds on one rank. Its caller holds the node's lock, except for `run_round` and `take`."""

    def __init__(self, host: Host, layout: RankLayout, rooms: Iterable[Room]) -> None:
        self._host = host
        self._layout = layout
        self._merger = StatusMerger()
        self._in_round = threading.Lock()
        self._is_in_same_round = True
        """Whether all ranks were in the same round last time."""
        self._last_merged: list[RankReport] = []
        self._new_agreements: list[Agreement] = []
        self._rooms: dict[RoomSide, tuple[Room, float]] = {}
        """Each room until its last agreement, with the time by which every rank must have opened it."""
        self._unreported: dict[RoomSide, None] = {}
        self._forced_failures: dict[RoomSide, Failure] = {}
        """The failures to report for rooms that are closed, or not yet open, on this rank."""
        self._failed_unopened: dict[RoomSide, tuple[Failure, float]] = {}
        """The rooms that failed before we opened them, each with its failure and the time when the entry expires."""
        for room in rooms:
            self.opened(room)

    def is_undecided(self, room: RoomImpl) -> bool:
        """Return whether an earlier room with this key still waits for its last agreement."""
        return _side_of(room) in self._rooms

    def has_failed(self, room: RoomImpl) -> bool:
        """Return whether the ranks agreed that this room had failed before we opened it."""
        failed = self._failed_unopened.get(_side_of(room))
        return failed is not None and self._host.driver.now() < failed[1]

    def opened(self, handle: Room) -> None:
        side = _side_of(room := impl_of(handle))
        failure = self._failed_unopened.pop(side)[0] if self.has_failed(room) else None
        if failure is None or side in self._forced_failures:
            self._rooms[side] = (handle, self._host.driver.now() + deadlines_of(room.entity.data.terms).meet)
            self._unreported[side] = None
        if failure is not None:
            room.fail(failure, handle)

    def changed(self, room: RoomImpl) -> None:
        side = _side_of(room)
        if side in self._rooms and self._rooms[side][0] is room.handle:
            self._unreported[side] = None

    def take(self) -> list[Agreement]:
        """Return the agreements that have been reached since the last call."""
        reached, self._new_agreements = self._new_agreements, []
        return reached

    def run_round(self, all_gather: AllGather) -> None:
        """Run one round. Rounds must not overlap, or the ranks could merge two of them in different orders."""
        if not self._in_round.acquire(blocking=False):
            raise RuntimeError("agree() is already running on this node; call it from one thread or task")
        try:
            self._exchange_reports(all_gather)
        finally:
            self._in_round.release()

    def _exchange_reports(self, all_gather: AllGather) -> None:
        """Gather exactly once, whatever has happened, so that a rank that has just restarted can join any round."""
        host, layout = self._host, self._layout
        with host.lock:
            host.check_open()
            self._fail_overdue_rooms()
            reported, self._unreported = self._unreported, {}
            rooms, merged = list(map(self._report_on, reported)), None if self._is_in_same_round else self._last_merged
            ours = RankReport(host.peer, layout.rank, layout.group, self._merger.round, rooms, merged)
        try:
            reports = self._of_our_group(all_gather(encode(ours)))
        except BaseException:
            with host.lock:
                self._unreported |= reported
            raise
        with host.lock:
            self._is_in_same_round = all(report.round == ours.round for report in reports)
            if self._is_in_same_round:
                self._merge(reports)
            else:
                self._unreported |= reported
                self._resynchronize(reports)

    def _merge(self, reports: list[RankReport]) -> None:
        self._last_merged = [replace(report, last_merged=None) for report in reports]
        self._new_agreements += map(self._accept, self._merger.merge(reports))

    def _resynchronize(self, reports: list[RankReport]) -> None:
        """Bring ranks that are in different rounds into the same one.

        If a gather raised on only some ranks, those now merge the round that they missed. If a rank has restarted,
        all start afresh.
        """
        slowest = min(report.round for report in reports)
        missed = next(report.last_merged for report in reports if report.round > slowest)
        if missed is None:
            return  # The ranks that are ahead will include it in their next reports.
        if [(report.peer, report.round) for report in missed] != [(report.peer, slowest) for report in reports]:
            self._start_afresh()
        elif self._merger.round == slowest:
            self._merge(missed)

    def _of_our_group(self, gathered: Iterable[bytes]) -> list[RankReport]:
        name, group = node_name_of(self._host.peer), self._layout.group
        reports = [r for r in map(_decode_report, gathered) if (node_name_of(r.peer), r.group) == (name, group)]
        ranks = [report.rank for report in reports]
        if self._layout.rank not in ranks or len(set(ranks)) < len(ranks):
            raise ValueError(
                f"the group holds ranks {ranks} of node {name}; it needs this one, and each once:"
                " give every Node its rank= and world_size="
            )
        return sorted(reports, key=lambda report: report.rank)

    def _report_on(self, side: RoomSide) -> RoomReport:
        forced = self._forced_failures.get(side)
        if side not in self._rooms:
            return RoomReport(side, Status.FAILED, True, forced)
        room = impl_of(self._rooms[side][0])
        status, failure = Status.FAILED if forced else room.status, room.entity.failure or forced
        return RoomReport(side, status, room.is_releasable, failure, not isinstance(room.id, str), room.ranks)

    def _fail_overdue_rooms(self) -> None:
        now = self._host.driver.now()
        for side, ranks in self._merger.absent.items():
            if side in self._rooms and now > self._rooms[side][1]:
                self._force_failure(side, Failure("deadline", f"ranks {ranks} did not open the room in time"))

    def _force_failure(self, side: RoomSide, failure: Failure) -> None:
        if side not in self._forced_failures:
            self._forced_failures[side] = failure
            self._unreported[side] = None

    def _start_afresh(self) -> None:
        """Fail every room under way. Reports hold only changes, so a restarted rank cannot know their states."""
        self._merger, self._last_merged = StatusMerger(), []
        self._forced_failures = dict.fromkeys(self._rooms, _RANK_RESTARTED)
        self._unreported = dict.fromkeys(self._rooms)

    def _accept(self, merged: RoomReport) -> Agreement:
        """Apply what the ranks have agreed to this rank's side of the room."""
        side = merged.room_side
        handle = self._rooms[side][0] if side in self._rooms else None
        if merged.failure is not None:
            if handle is not None:
                impl_of(handle).fail(merged.failure, handle)
            elif not merged.releasable and (merged.ranks is None or self._layout.rank in merged.ranks):
                self._force_failure(side, merged.failure)
                self._failed_unopened[side] = (merged.failure, self._host.driver.now() + TOMBSTONE_S)
                if len(self._failed_unopened) > MAX_TOMBSTONES:
                    del self._failed_unopened[next(iter(self._failed_unopened))]
        if merged.releasable:
            for known in (self._rooms, self._forced_failures, self._unreported):
                known.pop(side, None)
        id, attempt = split_room_key(side[0])
        return Agreement(
            int(id) if merged.numeric_id else id, attempt, "sender" if side[1] == "sender" else "receiver",
            merged.status, merged.releasable, merged.failure, handle,
        )  # fmt: skip


def _side_of(room: RoomImpl) -> RoomSide:
    return room.key, room.machine.name
