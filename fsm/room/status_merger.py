"""Merges the room statuses of a group of ranks into one verdict for each room.

In each round, the ranks exchange reports. Every rank merges the same reports in the same order, so all reach the same
verdicts. A report holds only the rooms that changed on its rank, so a waiting room costs nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...events.event import Failure, Value
from .status import SETTLED, Status

RoomSide = tuple[str, str]
"""A room's key, and `sender` or `receiver`, since one node may have both sides."""


class RoomReport(Value, array_like=True):
    """One rank's status for one side of a room, or the verdict that merges those of all ranks."""

    room_side: RoomSide
    """The room and side that the report is about."""
    status: Status
    releasable: bool
    """Whether the blocks may be reused. In a verdict, whether they may on every rank."""
    failure: Failure | None
    numeric_id: bool = False
    """Whether the owner gave the room's id as an int, which the key does not show."""
    ranks: tuple[int, ...] | None = None
    """The ranks that take part in the room, or None if all do."""


class RankReport(Value, array_like=True):
    """What one rank sends to the others in one round."""

    peer: str
    rank: int
    group: int
    """The rank's data-parallel group. Each group agrees separately."""
    round: int
    """How many rounds the rank has merged."""
    rooms: list[RoomReport]
    """The rooms that have changed on this rank since its last report."""
    last_merged: "list[RankReport] | None" = None
    """The last reports that this rank merged. Sent only after a round that found the ranks out of step."""


@dataclass(slots=True)
class _RoomState:
    """Each rank's latest report about one side of a room, and the latest verdict."""

    reports: dict[int, RoomReport] = field(default_factory=dict[int, RoomReport])
    verdict: RoomReport | None = None


class StatusMerger:
    """Keeps the ranks' latest reports about each room, until the room is releasable on all of them."""

    def __init__(self) -> None:
        self.round = 0
        """How many rounds have been merged."""
        self.absent: dict[RoomSide, list[int]] = {}
        """For each unfinished room that some ranks have not opened, those ranks."""
        self._rooms: dict[RoomSide, _RoomState] = {}

    def merge(self, rank_reports: Sequence[RankReport]) -> list[RoomReport]:
        """Merge one round, and return the verdicts that changed, sorted by room. A releasable one is a room's last."""
        self.round += 1
        touched: set[RoomSide] = set()
        for rank_report in rank_reports:
            for report in rank_report.rooms:
                touched.add(report.room_side)
                self._rooms.setdefault(report.room_side, _RoomState()).reports[rank_report.rank] = report
        all_ranks = sorted(rank_report.rank for rank_report in rank_reports)
        changed: list[RoomReport] = []
        for room_side in sorted(touched):
            room = self._rooms[room_side]
            verdict = self._verdict(room_side, room, all_ranks)
            if verdict != room.verdict:
                room.verdict = verdict
                changed.append(verdict)
            if verdict.releasable:
                del self._rooms[room_side]
        return changed

    def _verdict(self, room_side: RoomSide, room: _RoomState, all_ranks: list[int]) -> RoomReport:
        """Return a room's verdict, and update `absent`.

        The status is the lowest over the ranks, where a rank that has not opened the room counts as bootstrapping. Once
        a verdict is a success or a failure, its status no longer changes.
        """
        reports = [report for _, report in sorted(room.reports.items())]
        first = room.verdict or reports[0]
        absent = [
            rank for rank in all_ranks if rank not in room.reports and (first.ranks is None or rank in first.ranks)
        ]
        if room.verdict is not None and room.verdict.status in SETTLED:
            status, failure = room.verdict.status, room.verdict.failure
        else:
            status = min([report.status for report in reports] + [Status.BOOTSTRAPPING] * len(absent))
            failure = next((report.failure for report in reports if report.status is Status.FAILED), None)
        self.absent.pop(room_side, None)
        if absent and status not in SETTLED:
            self.absent[room_side] = absent
        releasable = status in SETTLED and not absent and all(report.releasable for report in reports)
        return RoomReport(room_side, status, releasable, failure, first.numeric_id, first.ranks)
