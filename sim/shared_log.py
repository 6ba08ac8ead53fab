"""A log in a simulated database, which a leader and its standbys share."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ..events.log.store import DeposedError, LogError, Position, RecordBatch
from ..events.peers import incarnation_of
from .control_plane import SimControlPlane
from .disks import Disk
from .scheduler import Scheduler

_DATABASE = "(the database)"
"""The database's name in a partition. No node has it, so the database is always on the other side."""


@dataclass
class LeaseRow:
    """What the database knows of one shared log: who has held its lease, until when, and its last record."""

    holders: list[str] = field(default_factory=list[str])
    """The incarnation that held the lease in each epoch, from epoch 1."""
    ends_at: float = 0.0
    last_seq: int = 0


class SharedLog:
    """One node's connection to a shared log.

    A partition can cut requests and replies separately, so a write may be stored although the call raises.
    """

    def __init__(
        self, disk: Disk, row: LeaseRow, node: str, own: Disk, control_plane: SimControlPlane, clock: Scheduler
    ) -> None:
        self.name, self.is_indexed, self.snapshot_every_bytes = disk.name, disk.is_indexed, disk.snapshot_every_bytes
        self.epoch = 0
        self._disk, self._row = disk, row
        self._node, self._own = node, own
        self._control_plane, self._clock = control_plane, clock
        self._lease_s = 0.0
        self._is_connected = False

    def acquire(self, stream: str, holder: str, lease_s: float) -> float:
        """Take the lease and return 0, or return the seconds for which another node still holds it."""
        self._send_request()
        row, holder = self._row, incarnation_of(holder)
        left_s = 0 if row.holders[-1:] == [holder] else max(0, row.ends_at - self._clock.now)
        if not left_s:
            row.holders.append(holder)
            row.ends_at = self._clock.now + lease_s
        self._receive_reply()
        if not left_s:
            self.epoch, self._lease_s = len(row.holders), lease_s
        return left_s and max(left_s, 0.001)

    def renew(self) -> None:
        self._check_epoch()
        self._receive_reply()

    def append(self, batches: Sequence[RecordBatch]) -> None:
        self._check_epoch()
        if batches[0].first_seq > self._row.last_seq:  # Otherwise this repeats an append whose reply was lost.
            self._disk.append(batches)
            self._row.last_seq = batches[-1].last_seq
        self._receive_reply()

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        self._check_epoch()
        self._disk.add_snapshot(stream, seq, payload, span_bytes)
        self._receive_reply()

    def save_position(self, stream: str, follower: str, position: Position | None) -> None:
        self._check_epoch()
        self._disk.save_position(stream, follower, position)
        self._receive_reply()

    def positions(self, stream: str) -> dict[str, Position]:
        return self._disk_for_reading().positions(stream)

    def streams(self) -> list[str]:
        return self._disk_for_reading().streams()

    def truncated_through(self, stream: str) -> int:
        return self._disk_for_reading().truncated_through(stream)

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        disk = self._disk_for_reading()
        return disk.batches(stream, after, topics) if after < self._row.last_seq else iter(())

    def snapshots(self, stream: str) -> list[int]:
        return self._disk_for_reading().snapshots(stream)

    def snapshot(self, stream: str, seq: int) -> bytes:
        return self._disk_for_reading().snapshot(stream, seq)

    def close(self) -> None:
        """Give up the lease, if this node holds it and can reach the database."""
        if self.epoch == len(self._row.holders) and self._is_open(self._node, _DATABASE):
            self._row.ends_at = 0.0

    def _check_epoch(self) -> None:
        """Send a request that extends the lease. Raise `DeposedError` if another node has taken the lease."""
        self._send_request()
        if self.epoch != len(self._row.holders):
            self._receive_reply()
            raise DeposedError(f"{self.name}: {self._row.holders[-1]} writes to it")
        self._row.ends_at = self._clock.now + self._lease_s

    def _disk_for_reading(self) -> Disk:
        """Return the disk for a read, after a round trip to the database."""
        self._send_request()
        self._receive_reply()
        return self._disk

    def _send_request(self) -> None:
        """Raise `LogError` unless a request reaches the database. A new connection needs both directions."""
        may_connect = self._is_connected or self._is_open(_DATABASE, self._node)
        self._is_connected = may_connect and self._is_open(self._node, _DATABASE)
        if not self._is_connected:
            raise LogError(f"{self.name}: the database cannot be reached")

    def _receive_reply(self) -> None:
        """Raise `LogError`, and lose the connection, unless the database's reply arrives."""
        if not self._is_open(_DATABASE, self._node):
            self._is_connected = False
            raise LogError(f"{self.name}: the database has not answered")

    def _is_open(self, source: str, target: str) -> bool:
        return not (self._own.failures or self._control_plane.is_cut(source, target))
