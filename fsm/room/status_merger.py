"""Agreement among ranks. Each counts the same ballots in the same order, so each comes to the same verdicts.

A ballot holds only what changed on its rank, so a round costs nothing for rooms that are waiting.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...events.event import Failure, Value
from .status import SETTLED, Status

RoomSide = tuple[str, str]
"""A room's key, and `sender` or `receiver`: one node may be both."""


class RoomReport(Value, array_like=True):
    subject: RoomSide
    status: Status
    releasable: bool
    failure: Failure | None
    numeric_id: bool = False
    ranks: tuple[int, ...] | None = None
    """Those that take part in the room, unless all do."""


class RankReport(Value, array_like=True):
    peer: str
    rank: int
    group: int
    round: int
    votes: list[RoomReport]
    counted: "list[RankReport] | None" = None
    """After a round in which the ranks were out of step: the last ballots that this one counted."""


@dataclass(slots=True)
class _Count:
    votes: dict[int, RoomReport] = field(default_factory=dict[int, RoomReport])
    verdict: RoomReport | None = None


class StatusMerger:
    def __init__(self) -> None:
        self.round = 0
        self.absent: dict[RoomSide, list[int]] = {}
        """For each room that has no final verdict, the ranks that have not opened it, if any."""
        self._counts: dict[RoomSide, _Count] = {}

    def count(self, ballots: Sequence[RankReport]) -> list[RoomReport]:
        """The verdicts that changed, by key. A room's last is the one that is releasable."""
        self.round += 1
        touched: set[RoomSide] = set()
        for ballot in ballots:
            for vote in ballot.votes:
                touched.add(vote.subject)
                self._counts.setdefault(vote.subject, _Count()).votes[ballot.rank] = vote
        voters = sorted(ballot.rank for ballot in ballots)
        changed: list[RoomReport] = []
        for subject in sorted(touched):
            count = self._counts[subject]
            verdict = self._verdict(subject, count, voters)
            if verdict != count.verdict:
                count.verdict = verdict
                changed.append(verdict)
            if verdict.releasable:
                del self._counts[subject]
        return changed

    def _verdict(self, subject: RoomSide, count: _Count, voters: list[int]) -> RoomReport:
        votes = [vote for _, vote in sorted(count.votes.items())]
        first = count.verdict or votes[0]
        absent = [rank for rank in voters if rank not in count.votes and (first.ranks is None or rank in first.ranks)]
        if count.verdict is not None and count.verdict.status in SETTLED:
            status, failure = count.verdict.status, count.verdict.failure
        else:
            status = min([vote.status for vote in votes] + [Status.BOOTSTRAPPING] * len(absent))
            failure = next((vote.failure for vote in votes if vote.status is Status.FAILED), None)
        self.absent.pop(subject, None)
        if absent and status not in SETTLED:
            self.absent[subject] = absent
        releasable = status in SETTLED and not absent and all(vote.releasable for vote in votes)
        return RoomReport(subject, status, releasable, failure, first.numeric_id, first.ranks)
