"""One connection to PostgreSQL that is made again when it breaks, and on which no call waits for ever."""

import re
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, LiteralString, cast
from urllib.parse import unquote

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from .sql_log import Row

ANSWER_S = 20.0
"""For one statement. TCP notices a dead host sooner, but not a server that hangs."""

_SCHEMA = re.compile(r"(?<=[?&])schema=([^&]*)(?:&|$)")
_CLIENT_DEFAULTS = {
    "application_name": "kvratchet",
    "connect_timeout": 2,
    "tcp_user_timeout": 3000,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
}
_IS_IN_USE = "SELECT 1 WHERE current_setting('kvratchet.in_use', true) = 'yes'"
"""Finds the mark that `_SET_UP` leaves. A pooler in session mode clears it between its clients."""
_SET_UP = """
    SELECT set_config('kvratchet.in_use', 'yes', false),
        set_config('search_path', ?, false), set_config('idle_in_transaction_session_timeout', ?, false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('tcp_keepalives_idle', '5', false), set_config('tcp_keepalives_interval', '1', false),
        set_config('synchronous_commit',
            regexp_replace(current_setting('synchronous_commit'), 'off|local', 'on'), false)
"""


class _Connection(psycopg.Connection[Row]):
    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        return super().wait(gen, interval, ANSWER_S if timeout is None else timeout)


class Session:
    def __init__(self, url: str, *, writes: bool) -> None:
        """`schema=` in the URL is ours; the rest is libpq's."""
        self.schema = unquote(found[1]) if (found := _SCHEMA.search(url)) else "kvratchet"
        self._settings: dict[str, Any] = _CLIENT_DEFAULTS | conninfo_to_dict(_SCHEMA.sub("", url).rstrip("?&"))
        if writes:  # libpq would settle for the first host that answers, even a replica
            self._settings.setdefault("target_session_attrs", "read-write")
        self._idle_s = 60.0
        self._connection: _Connection | None = None

    def limit_idle_transactions(self, seconds: float) -> None:
        """If we freeze with a lock in hand, the server takes it back after that long."""
        if seconds != self._idle_s:
            self._idle_s = seconds
            self.close()

    def rows(self, query: str, *values: object) -> list[Row]:
        """Outside a transaction it is tried twice, so it must be safe to repeat: an old connection may be dead."""
        is_repeatable = self._connection is not None and not self._connection.info.transaction_status
        try:
            return self._rows(query, values)
        except psycopg.OperationalError:
            if not (is_repeatable and self._connection is not None and self._connection.broken):
                raise
        self.close()
        return self._rows(query, values)

    def quoted_schema(self) -> str:
        return sql.Identifier(self.schema).as_string()

    @contextmanager
    def transaction(self) -> Generator[None]:
        try:
            self.rows("BEGIN")
            yield
            self.rows("COMMIT")
        except BaseException:
            self.close()  # which rolls back, and needs no answer
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _rows(self, query: str, values: tuple[object, ...]) -> list[Row]:
        if self._connection is None:
            self._connection = _Connection.connect(autocommit=True, **self._settings)
            if self._rows(_IS_IN_USE, ()):
                raise psycopg.InterfaceError(
                    "the server's session is shared with another client, whose schema and settings would apply;"
                    " put the pooler in session mode, or connect to PostgreSQL directly"
                )
            self._rows(_SET_UP, (self.quoted_schema(), f"{min(round(self._idle_s * 1000), 2**31 - 1)}ms"))
        text = cast(LiteralString, query.replace("?", "%s") if values else query)
        cursor = self._connection.execute(text, values or None, binary=True)
        return cursor.fetchall() if cursor.description else []
