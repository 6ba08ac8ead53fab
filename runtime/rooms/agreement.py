"""One rank's part in `Node.agree`: it casts its rooms' votes, and holds those rooms to the verdicts."""

# pyright: reportPrivateUsage=false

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
from ..core.host import Host
from .room import Room

AllGather = Callable[[bytes], Iterable[bytes]]

_decode_ballot = msgspec.msgpack.Decoder(RankReport).decode
_OUT_OF_STEP = Failure("aborted", "a rank was restarted")


class Agreement(NamedTuple):
    """What all ranks hold of one room. Only `room` differs between them."""

    id: int | str
    attempt: int
    side: Literal["sender", "receiver"]
    status: Status
    releasable: bool
    """On every rank. This is the room's last agreement."""
    failure: Failure | None
    room: Room | None
    """None on a rank that has not opened it."""


class Agreements:
    def __init__(self, host: Host, place: RankLayout, rooms: Iterable[Room]) -> None:
        self._host = host
        self._place = place
        self._tally = StatusMerger()
        self._in_round = threading.Lock()
        self._in_step = True
        self._counted: list[RankReport] = []
        self._reached: list[Agreement] = []
        self._rooms: dict[RoomSide, tuple[Room, float]] = {}
        """Until their last verdict, with the time by which every rank must have opened them."""
        self._unreported: dict[RoomSide, None] = {}
        self._vetoes: dict[RoomSide, Failure] = {}
        """Votes to fail that no room of ours can cast, since it is closed or not yet open."""
        self._failed_unopened: dict[RoomSide, tuple[Failure, float]] = {}
        """Like tombstones: the cause that such a room is to open with, and until when."""
        for room in rooms:
            self.opened(room)

    def is_undecided(self, room: Room) -> bool:
        return _subject(room) in self._rooms

    def has_failed(self, room: Room) -> bool:
        failed = self._failed_unopened.get(_subject(room))
        return failed is not None and self._host.driver.now() < failed[1]

    def opened(self, room: Room) -> None:
        subject = _subject(room)
        failure = self._failed_unopened.pop(subject)[0] if self.has_failed(room) else None
        if failure is None or subject in self._vetoes:
            self._rooms[subject] = (room, self._host.driver.now() + deadlines_of(room._entity.data.terms).meet)
            self._unreported[subject] = None
        if failure is not None:
            room._fail(failure)

    def changed(self, room: Room) -> None:
        subject = _subject(room)
        if subject in self._rooms and self._rooms[subject][0] is room:
            self._unreported[subject] = None

    def take(self) -> list[Agreement]:
        reached, self._reached = self._reached, []
        return reached

    def hold_round(self, all_gather: AllGather) -> None:
        """Refuses to overlap another round, since ranks could then count the two in different orders."""
        if not self._in_round.acquire(blocking=False):
            raise RuntimeError("agree() is already running on this node; call it from one thread or task")
        try:
            self._hold_round(all_gather)
        finally:
            self._in_round.release()

    def _hold_round(self, all_gather: AllGather) -> None:
        """Always exactly one gather of one ballot, so that a rank that has just restarted can join any round."""
        host, place = self._host, self._place
        with host.lock:
            host.check_open()
            self._veto_the_overdue()
            reported, self._unreported = self._unreported, {}
            votes, counted = list(map(self._vote, reported)), None if self._in_step else self._counted
            ours = RankReport(host.peer, place.rank, place.group, self._tally.round, votes, counted)
        try:
            ballots = self._of_our_group(all_gather(encode(ours)))
        except BaseException:
            with host.lock:
                self._unreported |= reported
            raise
        with host.lock:
            self._in_step = all(ballot.round == ours.round for ballot in ballots)
            if self._in_step:
                self._count(ballots)
            else:
                self._unreported |= reported
                self._get_in_step(ballots)

    def _count(self, ballots: list[RankReport]) -> None:
        self._counted = [replace(ballot, counted=None) for ballot in ballots]
        self._reached += map(self._accept, self._tally.count(ballots))

    def _get_in_step(self, ballots: list[RankReport]) -> None:
        """A gather raised on only some ranks, which then count the round that they missed. Or a rank is new."""
        slowest = min(ballot.round for ballot in ballots)
        counted = next(ballot.counted for ballot in ballots if ballot.round > slowest)
        if counted is None:
            return  # it comes with the next ballots
        if [(ballot.peer, ballot.round) for ballot in counted] != [(ballot.peer, slowest) for ballot in ballots]:
            self._start_afresh()
        elif self._tally.round == slowest:
            self._count(counted)

    def _of_our_group(self, gathered: Iterable[bytes]) -> list[RankReport]:
        name, group = node_name_of(self._host.peer), self._place.group
        ballots = [b for b in map(_decode_ballot, gathered) if (node_name_of(b.peer), b.group) == (name, group)]
        ranks = [ballot.rank for ballot in ballots]
        if self._place.rank not in ranks or len(set(ranks)) < len(ranks):
            raise ValueError(
                f"the group holds ranks {ranks} of node {name}; it needs this one, and each once:"
                " give every Node its rank= and world_size="
            )
        return sorted(ballots, key=lambda ballot: ballot.rank)

    def _vote(self, subject: RoomSide) -> RoomReport:
        veto = self._vetoes.get(subject)
        if subject not in self._rooms:
            return RoomReport(subject, Status.FAILED, True, veto)
        room = self._rooms[subject][0]
        status = Status.FAILED if veto else room._status
        return RoomReport(
            subject, status, room._releasable, room.failure or veto, not isinstance(room.id, str), room._ranks
        )

    def _veto_the_overdue(self) -> None:
        now = self._host.driver.now()
        for subject, ranks in self._tally.absent.items():
            if subject in self._rooms and now > self._rooms[subject][1]:
                self._veto(subject, Failure("deadline", f"ranks {ranks} did not open the room in time"))

    def _veto(self, subject: RoomSide, failure: Failure) -> None:
        if subject not in self._vetoes:
            self._vetoes[subject] = failure
            self._unreported[subject] = None

    def _start_afresh(self) -> None:
        """Ballots hold only changes, so a rank that lacks the earlier ones cannot judge the rooms under way."""
        self._tally, self._counted = StatusMerger(), []
        self._vetoes = dict.fromkeys(self._rooms, _OUT_OF_STEP)
        self._unreported = dict.fromkeys(self._rooms)

    def _accept(self, verdict: RoomReport) -> Agreement:
        subject = verdict.subject
        room = self._rooms[subject][0] if subject in self._rooms else None
        if verdict.failure is not None:
            if room is not None:
                room._fail(verdict.failure)
            elif not verdict.releasable and (verdict.ranks is None or self._place.rank in verdict.ranks):
                self._veto(subject, verdict.failure)
                self._failed_unopened[subject] = (verdict.failure, self._host.driver.now() + TOMBSTONE_S)
                if len(self._failed_unopened) > MAX_TOMBSTONES:
                    del self._failed_unopened[next(iter(self._failed_unopened))]
        if verdict.releasable:
            for known in (self._rooms, self._vetoes, self._unreported):
                known.pop(subject, None)
        id, attempt = split_room_key(subject[0])
        side = "sender" if subject[1] == "sender" else "receiver"
        return Agreement(
            int(id) if verdict.numeric_id else id, attempt, side, verdict.status, verdict.releasable,
            verdict.failure, room,
        )  # fmt: skip


def _subject(room: Room) -> RoomSide:
    return room._key, room._machine.name
