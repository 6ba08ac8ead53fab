"""A log that hosts share. A stream's row is also its lease, and every write passes through that row."""

import math
import time
from collections.abc import Collection, Generator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import psycopg

from .postgres_session import Session
from .sql_log import FORMAT_VERSION, PAGE_BYTES, Row, SqlLog
from .store import DeposedError, LogError, Mode, RecordBatch

_TABLES = (
    f"CREATE TABLE kvratchet_format AS SELECT {FORMAT_VERSION} AS version",
    """CREATE TABLE streams (
        stream     text        PRIMARY KEY,
        forgotten  bigint      NOT NULL,
        last_seq   bigint      NOT NULL,
        epoch      bigint      NOT NULL DEFAULT 0,
        holder     text,
        lease_s    float8      NOT NULL DEFAULT 0,
        renewed_at timestamptz NOT NULL DEFAULT now()
    )""",
    """CREATE TABLE batches (
        stream    text   NOT NULL,
        first_seq bigint NOT NULL,
        count     bigint NOT NULL,
        checksum  bigint NOT NULL,
        topics    bytea  NOT NULL,
        payload   bytea  NOT NULL,
        PRIMARY KEY (stream, first_seq)
    )""",
    """CREATE TABLE snapshots (
        stream     text   NOT NULL,
        seq        bigint NOT NULL,
        span_bytes bigint NOT NULL,
        checksum   bigint NOT NULL,
        payload    bytea  NOT NULL,
        PRIMARY KEY (stream, seq)
    )""",
    # Compressing would cost more time than the commit.
    "ALTER TABLE batches ALTER payload SET STORAGE EXTERNAL",
)
_SET_UP_LOCK = int.from_bytes(b"kvra")
_PAGE_ROWS = 2000
_WATCH_EVERY_S = 0.05

# Nobody could renew while the server was down, so a lease counts from its start at the earliest.
_LEFT_S = "lease_s - extract(epoch FROM clock_timestamp() - greatest(renewed_at, pg_postmaster_start_time()))::float8"
_ACQUIRE = f"""
    UPDATE streams SET epoch = epoch + 1, holder = ?, lease_s = ?, renewed_at = clock_timestamp()
    WHERE stream = ? AND (holder IS NULL OR holder = ? OR {_LEFT_S} <= 0) RETURNING epoch, last_seq
"""
# A database that was restored can give out an epoch again, so that alone is no fence.
_OURS = "stream = ? AND epoch = ? AND holder IS NOT DISTINCT FROM ?"
_RENEW = f"UPDATE streams SET renewed_at = clock_timestamp() WHERE {_OURS} AND last_seq >= ? RETURNING 1"
# One statement, so that a writer that freezes holds no lock. A repeat of the same batch changes nothing.
_APPEND = f"""
    WITH ours AS (
        UPDATE streams SET last_seq = greatest(last_seq, ?), renewed_at = clock_timestamp()
        WHERE {_OURS} AND last_seq >= ? RETURNING stream
    )
    INSERT INTO batches SELECT stream, ?, ?, ?, ?, ? FROM ours
    ON CONFLICT (stream, first_seq) DO UPDATE SET count = batches.count WHERE batches.checksum = excluded.checksum
    RETURNING 1
"""


class PostgresLog(SqlLog):
    """Every write waits for its commit: one that the server lost would leave a gap."""

    def __init__(self, url: str, name: str, mode: Mode, *, keep_bytes: float = math.inf) -> None:
        super().__init__(name, keep_bytes)
        self.identity = url
        self.epoch = 0
        self._leased: str | None = None
        self._holder: str | None = None
        self._named: set[str] = set()
        self._known_seq: dict[str, int] = {}
        """By stream, the last record that the database has had. Even an idle writer must notice its loss."""
        try:
            self._session = Session(url, writes=mode != "read")
        except (psycopg.Error, UnicodeError):  # its message may quote the password
            raise LogError(f"{name}: not a URL that PostgreSQL reads; check its options and its %-escapes") from None
        try:
            with self._explained("open"):
                if mode != "read" and not self._exists():
                    self._create()
                if not self._exists():
                    raise LogError(f"{name}: schema {self._session.schema} holds no kvratchet log")
                self._check_version(self._rows("SELECT max(version) FROM kvratchet_format")[0][0] or 0)
        except LogError:
            self._session.close()
            raise

    def acquire(self, stream: str, holder: str, lease_s: float) -> float:
        self._session.limit_idle_transactions(lease_s)
        with self._explained("write"):
            self._name(stream, 0)
            for epoch, last_seq in self._rows(_ACQUIRE, holder, lease_s, stream, holder):
                self.epoch, self._leased, self._holder = epoch, stream, holder
                self._known_seq[stream] = last_seq
                return 0
            self._named.discard(stream)  # the row may be gone
            return max(0.001, sum(self._column(f"SELECT {_LEFT_S} FROM streams WHERE stream = ?", stream)))

    def renew(self) -> None:
        if self._leased is not None:
            with self._explained("write"):
                self._pass_fence(self._leased)

    def append(self, batches: Sequence[RecordBatch]) -> None:
        stream = batches[0].stream
        with self._explained("write"):
            self._name(stream, batches[0].first_seq - 1)
            with self._session.transaction() if len(batches) > 1 else nullcontext():
                for b in batches:
                    fence = (b.last_seq, *self._claim_to(stream), b.first_seq - 1)
                    if not self._rows(_APPEND, *fence, b.first_seq, b.count, b.checksum(), b.topics, b.payload):
                        raise self._refusal(stream, b.first_seq - 1)
        self._known_seq[stream] = batches[-1].last_seq

    def add_stream(self, stream: str, forgotten: int = 0) -> None:
        with self._explained("write"):
            self._name(stream, forgotten)

    def is_written(self, stream: str) -> bool:
        return any(self._column("SELECT holder IS NOT NULL FROM streams WHERE stream = ?", stream))

    def stopped(self, streams: list[str]) -> list[str]:
        """A node that was just killed still has its lease, so only a renewal shows that one is running."""
        query = f"SELECT stream, renewed_at FROM streams WHERE stream = ANY(?) AND holder IS NOT NULL AND {_LEFT_S} > 0"
        running = set[str]()
        with self._explained("read"):
            unsure: dict[str, object] = dict(self._rows(query, streams)) if streams else {}
            while unsure:
                time.sleep(_WATCH_EVERY_S)
                leased: dict[str, object] = dict(self._rows(query, list(unsure)))
                running |= {stream for stream, renewed_at in leased.items() if renewed_at != unsure[stream]}
                unsure = {stream: renewed_at for stream, renewed_at in leased.items() if stream not in running}
        return [stream for stream in streams if stream not in running]

    def erase(self) -> None:
        with self._explained("write"):
            self._rows("TRUNCATE streams, batches, snapshots")

    def close(self) -> None:
        if self._leased is not None:
            claim, self._leased = self._claim_to(self._leased), None
            with suppress(LogError), self._explained("write"):  # then the lease runs out instead
                self._rows(f"UPDATE streams SET holder = NULL WHERE {_OURS}", *claim)
        self._session.close()

    def _exists(self) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'kvratchet_format'"
        return bool(self._rows(query, self._session.schema))

    def _create(self) -> None:
        with self._session.transaction():
            self._rows("SELECT pg_advisory_xact_lock(?)", _SET_UP_LOCK)
            if self._exists():
                return
            # Even with IF NOT EXISTS, this takes a right that a schema's owner may lack.
            if not self._rows("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._session.schema):
                self._rows(f"CREATE SCHEMA {self._session.quoted_schema()}")
            self._rows("SELECT set_config('search_path', ?, false)", self._session.quoted_schema())
            for table in _TABLES:
                self._rows(table)

    def _name(self, stream: str, forgotten: int) -> None:
        if stream not in self._named:
            self._rows("INSERT INTO streams VALUES (?, ?, ?) ON CONFLICT DO NOTHING", stream, forgotten, forgotten)
            self._named.add(stream)

    def _claim_to(self, stream: str) -> tuple[str, int, str | None]:
        """Without a lease, only a stream that never had one can be written."""
        return (stream, self.epoch, self._holder) if stream == self._leased else (stream, 0, None)

    def _pass_fence(self, stream: str) -> None:
        if not self._rows(_RENEW, *self._claim_to(stream), known_seq := self._known_seq.get(stream, 0)):
            raise self._refusal(stream, known_seq)

    def _refusal(self, stream: str, known_seq: int) -> DeposedError:
        rows = self._rows("SELECT epoch, holder, last_seq FROM streams WHERE stream = ?", stream)
        epoch, holder, last_seq = rows[0] if rows else (-1, None, 0)
        ours = self._claim_to(stream)
        if epoch < ours[1] or ((stream, epoch, holder) == ours and last_seq < known_seq):
            return DeposedError(f"{self.name}: the database has lost what {stream} wrote after record {last_seq}")
        return DeposedError(self._second_writer(stream) + f": {holder}" * bool(holder))

    def _rows(self, query: str, *values: object) -> list[Row]:
        return self._session.rows(query, *values)

    def _batch_rows(self, stream: str, after: int, end: int, topics: Collection[bytes]) -> Generator[Row]:
        query = f"""
            SELECT first_seq, count, payload, topics, checksum FROM (
                SELECT *, sum(length(payload)) OVER (ORDER BY first_seq) - length(payload) AS before FROM batches
                WHERE stream = ? AND first_seq > ? AND first_seq <= ?
                AND ({"topics = ''" if topics else "TRUE"} {"OR position(? IN topics) > 0 " * len(topics)})
                ORDER BY first_seq LIMIT {_PAGE_ROWS}
            ) AS page WHERE before <= {PAGE_BYTES} ORDER BY first_seq
        """
        yield from self._rows(query, stream, after, end, *topics)

    @contextmanager
    def _writing(self, stream: str) -> Generator[None]:
        with self._explained("write"):
            self._name(stream, 0)
            with self._session.transaction():
                yield
                self._pass_fence(stream)  # last, so that the row is locked only briefly

    @contextmanager
    def _explained(self, verb: str) -> Generator[None]:
        try:
            yield
        except psycopg.Error as error:
            self._session.close()
            raise LogError(f"{self.name}: cannot {verb} the log: {' '.join(str(error).split())}") from None
