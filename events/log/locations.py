"""Which store a path or a URL stands for."""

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
"""Also what was meant for one: taken for a file's name, it would be shown with its password."""
_USER = re.compile(r"^\w+://[^@/?]*@")
_PASSWORD_OPTION = re.compile(r"(password\s*=).*", re.IGNORECASE | re.DOTALL)
_PASSWORD_OF_USER = re.compile(r"^(\s*(?:jdbc:)?+(?:[\w+]+:/+)?+[^:]*):.*@", re.DOTALL)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.search(location) is not None


def shown(location: Location) -> str:
    return without_password(text) if is_url(text := os.fspath(location)) else text


def without_password(url: str) -> str:
    return _PASSWORD_OF_USER.sub(r"\1:***@", _PASSWORD_OPTION.sub(r"\1***", url))


def open_log(location: Location, mode: Mode, *, claim: str | None = None, keep_bytes: float = math.inf) -> SqlLog:
    """`claim` keeps other writers from that stream of a file. In a shared log, its lease does."""
    if not is_url(location):
        if claim is not None:
            return LockedLog(location, mode, claim, keep_bytes)
        return SqliteLog(location, mode, keep_bytes=keep_bytes)
    url, name = os.fspath(location), shown(location)
    if not url.startswith(("postgresql://", "postgres://")):
        raise LogError(f"{name}: a log is a file, or a URL that begins with postgresql://")
    if "@" in _USER.sub("", url):  # libpq would take the rest of the password for a host, and quote it
        raise LogError(f"{name}: in a password or an option, write @ as %40, / as %2F and ? as %3F")
    with from_extra("postgres", "a log in PostgreSQL"):
        from .postgres_log import PostgresLog
    return PostgresLog(url, name, mode, keep_bytes=keep_bytes)
