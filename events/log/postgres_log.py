"""A log in PostgreSQL, which several hosts can share.

A stream's row in the table `streams` is also its lease. Every write checks that row, so the database rejects the writes
of a node whose lease another node has taken.
"""

import math
import time
from collections.abc import Collection, Generator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import psycopg

from .postgres_session import Session
from .sql_log import FOLLOWERS_TABLE, FORMAT_VERSION, PAGE_BYTES, Row, SqlLog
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
    FOLLOWERS_TABLE,
    # Compressing would cost more time than the commit.
    "ALTER TABLE batches ALTER payload SET STORAGE EXTERNAL",
)
_SET_UP_LOCK = int.from_bytes(b"kvra")
_PAGE_ROWS = 2000
_POLL_S = 0.05

# Nobody could renew while the server was down, so a lease counts from the server's start at the earliest.
_LEASE_LEFT_S = (
    "lease_s - extract(epoch FROM clock_timestamp() - greatest(renewed_at, pg_postmaster_start_time()))::float8"
)
_ACQUIRE = f"""
    UPDATE streams SET epoch = epoch + 1, holder = ?, lease_s = ?, renewed_at = clock_timestamp()
    WHERE stream = ? AND (holder IS NULL OR holder = ? OR {_LEASE_LEFT_S} <= 0) RETURNING epoch, last_seq
"""
# A database restored from a backup can give out an epoch twice, so the holder must match too.
_IS_OUR_LEASE = "stream = ? AND epoch = ? AND holder IS NOT DISTINCT FROM ?"
_RENEW = f"UPDATE streams SET renewed_at = clock_timestamp() WHERE {_IS_OUR_LEASE} AND last_seq >= ? RETURNING 1"
# This is one statement, so that a frozen writer holds no lock. Repeating it with the same batch changes nothing.
_APPEND = f"""
    WITH ours AS (
        UPDATE streams SET last_seq = greatest(last_seq, ?), renewed_at = clock_timestamp()
        WHERE {_IS_OUR_LEASE} AND last_seq >= ? RETURNING stream
    )
    INSERT INTO batches SELECT stream, ?, ?, ?, ?, ? FROM ours
    ON CONFLICT (stream, first_seq) DO UPDATE SET count = batches.count WHERE batches.checksum = excluded.checksum
    RETURNING 1
"""


class PostgresLog(SqlLog):
    """A `SqlLog` in one schema of a PostgreSQL database. It also implements `Leased`.

    Every write waits for a synchronous commit, because a write that the server lost would leave a gap in the stream.
    """

    def __init__(self, url: str, name: str, mode: Mode, *, keep_bytes: float = math.inf) -> None:
        super().__init__(name, keep_bytes)
        self.identity = url
        self.epoch = 0
        self._leased_stream: str | None = None
        self._holder: str | None = None
        self._known_seq: dict[str, int] = {}
        """The last record known to be stored, by stream. Renewals check it, so an idle writer notices a loss too."""
        try:
            self._session = Session(url, writes=mode != "read")
        except (psycopg.Error, UnicodeError):  # The original message may quote the password.
            raise LogError(f"{name}: not a URL that PostgreSQL reads; check its options and its %-escapes") from None
        try:
            with self._as_log_errors("open"):
                if mode != "read" and not self._exists():
                    self._create()
                if not self._exists():
                    raise LogError(f"{name}: schema {self._session.schema} holds no kvratchet log")
                if self._version() < FORMAT_VERSION and mode != "read":
                    self._migrate()
        except LogError:
            self._session.close()
            raise

    def acquire(self, stream: str, holder: str, lease_s: float) -> float:
        self._session.limit_idle_transactions(lease_s)
        with self._as_log_errors("write"):
            self._ensure_listed(stream, 0)
            for epoch, last_seq in self._rows(_ACQUIRE, holder, lease_s, stream, holder):
                self.epoch, self._leased_stream, self._holder = epoch, stream, holder
                self._known_seq[stream] = last_seq
                return 0
            self._listed_streams.discard(stream)  # The stream's row may have been deleted.
            return max(0.001, sum(self._column(f"SELECT {_LEASE_LEFT_S} FROM streams WHERE stream = ?", stream)))

    def renew(self) -> None:
        if self._leased_stream is not None:
            with self._as_log_errors("write"):
                self._renew_or_raise(self._leased_stream)

    def append(self, batches: Sequence[RecordBatch]) -> None:
        stream = batches[0].stream
        with self._as_log_errors("write"):
            self._ensure_listed(stream, batches[0].first_seq - 1)
            with self._session.transaction() if len(batches) > 1 else nullcontext():
                for b in batches:
                    fence = (b.last_seq, *self._fence_values(stream), b.first_seq - 1)
                    if not self._rows(_APPEND, *fence, b.first_seq, b.count, b.checksum(), b.topics, b.payload):
                        raise self._deposed_error(stream, b.first_seq - 1)
        self._known_seq[stream] = batches[-1].last_seq

    def add_stream(self, stream: str, truncated_through: int = 0) -> None:
        with self._as_log_errors("write"):
            self._ensure_listed(stream, truncated_through)

    def has_writer(self, stream: str) -> bool:
        return any(self._column("SELECT holder IS NOT NULL FROM streams WHERE stream = ?", stream))

    def stopped_streams(self, streams: list[str]) -> list[str]:
        """Return the streams whose node has stopped, waiting until each lease is renewed or expires.

        A node that was just killed still has its lease, so only a renewal shows that a node is running.
        """
        query = (
            "SELECT stream, renewed_at FROM streams"
            f" WHERE stream = ANY(?) AND holder IS NOT NULL AND {_LEASE_LEFT_S} > 0"
        )
        running = set[str]()
        with self._as_log_errors("read"):
            undecided: dict[str, object] = dict(self._rows(query, streams)) if streams else {}
            while undecided:
                time.sleep(_POLL_S)
                leased: dict[str, object] = dict(self._rows(query, list(undecided)))
                running |= {stream for stream, renewed_at in leased.items() if renewed_at != undecided[stream]}
                undecided = {stream: renewed_at for stream, renewed_at in leased.items() if stream not in running}
        return [stream for stream in streams if stream not in running]

    def erase(self) -> None:
        with self._as_log_errors("write"):
            self._rows("TRUNCATE streams, batches, snapshots, followers")

    def close(self) -> None:
        if self._leased_stream is not None:
            fence, self._leased_stream = self._fence_values(self._leased_stream), None
            with suppress(LogError), self._as_log_errors("write"):  # If this fails, the lease expires instead.
                self._rows(f"UPDATE streams SET holder = NULL WHERE {_IS_OUR_LEASE}", *fence)
        self._session.close()

    def _exists(self) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'kvratchet_format'"
        return bool(self._rows(query, self._session.schema))

    def _create(self) -> None:
        """Create the schema and the tables, unless another node does so first."""
        with self._session.transaction():
            self._rows("SELECT pg_advisory_xact_lock(?)", _SET_UP_LOCK)
            if self._exists():
                return
            # Even with IF NOT EXISTS, CREATE SCHEMA needs a privilege that the schema's owner may lack.
            if not self._rows("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._session.schema):
                self._rows(f"CREATE SCHEMA {self._session.quoted_schema()}")
            self._rows("SELECT set_config('search_path', ?, false)", self._session.quoted_schema())
            for table in _TABLES:
                self._rows(table)

    def _version(self) -> int:
        return self._check_version(self._rows("SELECT max(version) FROM kvratchet_format")[0][0] or 0)

    def _migrate(self) -> None:
        """Bring a log of format 1 up to date, unless another node does so first."""
        with self._session.transaction():
            self._rows("SELECT pg_advisory_xact_lock(?)", _SET_UP_LOCK)
            if self._version() < FORMAT_VERSION:
                self._rows(FOLLOWERS_TABLE)
                # An UPDATE would fail if the table is replicated, because it has no key.
                self._rows(f"INSERT INTO kvratchet_format VALUES ({FORMAT_VERSION})")

    def _ensure_listed(self, stream: str, after: int) -> None:
        """Insert a row for a stream that begins after the record `after`, unless the stream has one."""
        if stream not in self._listed_streams:
            self._rows("INSERT INTO streams VALUES (?, ?, ?) ON CONFLICT DO NOTHING", stream, after, after)
            self._listed_streams.add(stream)

    def _fence_values(self, stream: str) -> tuple[str, int, str | None]:
        """Return the values for `_IS_OUR_LEASE`. Without a lease, they match only a stream that never had one."""
        return (stream, self.epoch, self._holder) if stream == self._leased_stream else (stream, 0, None)

    def _renew_or_raise(self, stream: str) -> None:
        """Renew our lease. Raise `DeposedError` if another node has it, or if the database has lost our records."""
        if not self._rows(_RENEW, *self._fence_values(stream), known_seq := self._known_seq.get(stream, 0)):
            raise self._deposed_error(stream, known_seq)

    def _deposed_error(self, stream: str, known_seq: int) -> DeposedError:
        """Return the error for a rejected write, which says whether records were lost or another node took over."""
        rows = self._rows("SELECT epoch, holder, last_seq FROM streams WHERE stream = ?", stream)
        epoch, holder, last_seq = rows[0] if rows else (-1, None, 0)
        ours = self._fence_values(stream)
        if epoch < ours[1] or ((stream, epoch, holder) == ours and last_seq < known_seq):
            return DeposedError(f"{self.name}: the database has lost what {stream} wrote after record {last_seq}")
        return DeposedError(self._second_writer_message(stream) + f": {holder}" * bool(holder))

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
    def _write_transaction(self, stream: str) -> Generator[None]:
        with self._as_log_errors("write"):
            self._ensure_listed(stream, 0)
            with self._session.transaction():
                yield
                self._renew_or_raise(stream)  # This comes last, so that the stream's row is locked only briefly.

    @contextmanager
    def _as_log_errors(self, verb: str) -> Generator[None]:
        try:
            yield
        except psycopg.Error as error:
            self._session.close()
            raise LogError(f"{self.name}: cannot {verb} the log: {' '.join(str(error).split())}") from None
