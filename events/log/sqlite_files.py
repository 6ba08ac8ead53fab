"""Detects whether the files that a SQLite connection has open are still those that its path leads to."""

import os
from contextlib import suppress

COMPANION_SUFFIXES = ("-wal", "-shm")
"""The suffixes of the files that SQLite keeps beside a database."""


def identity_of(path: str) -> tuple[int, int] | None:
    """Return a file's device and inode, or None if it is missing. An open file's inode is never reused."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def remove_files(path: str, *suffixes: str) -> None:
    """Remove `path + suffix` for each suffix, if it exists. The suffix "" stands for the path itself."""
    for suffix in suffixes:
        with suppress(FileNotFoundError):
            os.remove(path + suffix)


class OpenFiles:
    """The identities of the main, `-wal` and `-shm` files that a connection has open.

    SQLite keeps writing to a file that was removed, and reports no error. Create this just after the connection has
    read from its database, when all three files exist.
    """

    def __init__(self, path: str, main: tuple[int, int] | None) -> None:
        self._path = path
        real = os.path.realpath(path)
        self._wal = f"{real}-wal"
        self._identities = {path: main} | {real + suffix: identity_of(real + suffix) for suffix in COMPANION_SUFFIXES}

    def describe_change(self) -> str | None:
        """Return a phrase that says which file was removed or replaced, or None if all are in place."""
        for name, identity in self._identities.items():
            if (found := identity_of(name)) is None or found != identity:
                return f"{name} was {'removed' if found is None else 'replaced'}"
        return None

    def main_is_in_place(self) -> bool:
        return self._is_in_place(self._path)

    def has_conflicting_wal(self) -> bool:
        """Return whether another connection has written to the same main file through a different WAL."""
        is_other = identity_of(self._wal) not in (None, self._identities[self._wal])
        return is_other and self.main_is_in_place() and os.path.getsize(self._wal) > 0

    def remove_companions(self) -> None:
        """Remove our `-wal` and `-shm` files. SQLite would apply them to whatever main file it finds beside them."""
        for name in self._identities.keys() - {self._path}:
            if self._is_in_place(name):
                remove_files(name, "")

    def _is_in_place(self, name: str) -> bool:
        return identity_of(name) == self._identities[name]
