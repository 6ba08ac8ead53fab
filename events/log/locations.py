"""Opens the right store for a path or a URL, and keeps passwords out of messages."""

import math
import os
import re

from ..extras import from_extra
from .locked_log import LockedLog
from .sql_log import SqlLog
from .sqlite_log import SqliteLog
from .store import LogError, Mode

Location = str | os.PathLike[str]

_URL = re.compile(r"\w://|^\s*(jdbc:)?postgres(ql)?(:|//)|password\s*=|^\w+:[^/]*@", re.IGNORECASE)
"""Matches a URL, and also a misspelt one. If that were taken for a file name, errors would show its password."""
_USER = re.compile(r"^\w+://[^@/?]*@")
_PASSWORD_OPTION = re.compile(r"(password\s*=).*", re.IGNORECASE | re.DOTALL)
_PASSWORD_OF_USER = re.compile(r"^(\s*(?:jdbc:)?+(?:[\w+]+:/+)?+[^:]*):.*@", re.DOTALL)


def is_url(location: object) -> bool:
    """Return whether a log's location is a database URL, or seems to be meant as one."""
    return isinstance(location, str) and _URL.search(location) is not None


def display_location(location: Location) -> str:
    """Return a log's location as it may appear in a message, with any password masked."""
    return without_password(text) if is_url(text := os.fspath(location)) else text


def without_password(url: str) -> str:
    return _PASSWORD_OF_USER.sub(r"\1:***@", _PASSWORD_OPTION.sub(r"\1***", url))


def open_log(location: Location, mode: Mode, *, claim: str | None = None, keep_bytes: float = math.inf) -> SqlLog:
    """Open the SQLite file or the PostgreSQL database at a location.

    Args:
        claim: A stream to lock against other writers of the file. PostgreSQL ignores it, since it uses leases.
        keep_bytes: How much of each stream retention keeps at least.

    Raises:
        LogError: The location is invalid, the log cannot be opened, or the stream is locked.
    """
    if not is_url(location):
        if claim is not None:
            return LockedLog(location, mode, claim, keep_bytes)
        return SqliteLog(location, mode, keep_bytes=keep_bytes)
    url, name = os.fspath(location), display_location(location)
    if not url.startswith(("postgresql://", "postgres://")):
        raise LogError(f"{name}: a log is a file, or a URL that begins with postgresql://")
    # With a second "@", libpq would take part of the password for the host, and quote it in an error.
    if "@" in _USER.sub("", url):
        raise LogError(f"{name}: in a password or an option, write @ as %40, / as %2F and ? as %3F")
    with from_extra("postgres", "a log in PostgreSQL"):
        from .postgres_log import PostgresLog
    return PostgresLog(url, name, mode, keep_bytes=keep_bytes)
