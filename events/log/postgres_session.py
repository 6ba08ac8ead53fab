"""A connection to PostgreSQL that reconnects when it breaks, and on which every call has a timeout."""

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
"""The timeout for one statement. TCP notices a dead host sooner, but not a server that hangs."""

_SCHEMA = re.compile(r"(?<=[?&])schema=([^&]*)(?:&|$)")
_CLIENT_DEFAULTS = {
    "application_name": "kvratchet",
    "connect_timeout": 2,
    "tcp_user_timeout": 3000,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
}
_IS_IN_USE = "SELECT 1 WHERE current_setting('kvratchet.in_use', true) = 'yes'"
"""Finds the mark that `_SET_UP` leaves, and so detects a server session that another client has set up.

A pooler in session mode clears the mark between its clients.
"""
_SET_UP = """
    SELECT set_config('kvratchet.in_use', 'yes', false),
        set_config('search_path', ?, false), set_config('idle_in_transaction_session_timeout', ?, false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('tcp_keepalives_idle', '5', false), set_config('tcp_keepalives_interval', '1', false),
        set_config('synchronous_commit',
            regexp_replace(current_setting('synchronous_commit'), 'off|local', 'on'), false)
"""


class _Connection(psycopg.Connection[Row]):
    """A psycopg connection whose waits time out after `ANSWER_S`."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        return super().wait(gen, interval, ANSWER_S if timeout is None else timeout)


class Session:
    """Runs statements in one schema, and connects whenever it has no connection.

    The URL's option `schema=` names the schema. The rest of the URL goes to libpq.
    """

    def __init__(self, url: str, *, writes: bool) -> None:
        self.schema = unquote(found[1]) if (found := _SCHEMA.search(url)) else "kvratchet"
        self._settings: dict[str, Any] = _CLIENT_DEFAULTS | conninfo_to_dict(_SCHEMA.sub("", url).rstrip("?&"))
        if writes:  # By default libpq takes the first host that answers, even a read-only replica.
            self._settings.setdefault("target_session_attrs", "read-write")
        self._idle_s = 60.0
        self._connection: _Connection | None = None

    def limit_idle_transactions(self, seconds: float) -> None:
        """Have the server end a transaction that is idle this long, so that a frozen node cannot keep its locks."""
        if seconds != self._idle_s:
            self._idle_s = seconds
            self.close()

    def rows(self, query: str, *values: object) -> list[Row]:
        """Run a statement and return its rows. Each `?` stands for a value.

        Outside a transaction, the statement is retried once if the old connection proves dead. So it must be safe to
        repeat.
        """
        is_repeatable = self._connection is not None and not self._connection.info.transaction_status
        try:
            return self._execute(query, values)
        except psycopg.OperationalError:
            if not (is_repeatable and self._connection is not None and self._connection.broken):
                raise
        self.close()
        return self._execute(query, values)

    def quoted_schema(self) -> str:
        return sql.Identifier(self.schema).as_string()

    @contextmanager
    def transaction(self) -> Generator[None]:
        try:
            self.rows("BEGIN")
            yield
            self.rows("COMMIT")
        except BaseException:
            self.close()  # Closing rolls back without waiting for the server.
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _execute(self, query: str, values: tuple[object, ...]) -> list[Row]:
        if self._connection is None:
            self._connection = _Connection.connect(autocommit=True, **self._settings)
            if self._execute(_IS_IN_USE, ()):
                raise psycopg.InterfaceError(
                    "the server's session is shared with another client, whose schema and settings would apply;"
                    " put the pooler in session mode, or connect to PostgreSQL directly"
                )
            self._execute(_SET_UP, (self.quoted_schema(), f"{min(round(self._idle_s * 1000), 2**31 - 1)}ms"))
        text = cast(LiteralString, query.replace("?", "%s") if values else query)
        cursor = self._connection.execute(text, values or None, binary=True)
        return cursor.fetchall() if cursor.description else []
