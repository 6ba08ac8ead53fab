"""Creates files and folders that only their owner can open, since logs may hold prompts."""

import os
import stat
import threading
from contextlib import suppress

FILE_MODE = 0o600
_FOLDER_MODE = 0o700

descriptors_lock = threading.Lock()
"""Held by a thread while it briefly opens a file that another thread might lock.

Closing any descriptor of a file drops all of the process's POSIX locks on that file.
"""
os.register_at_fork(
    before=descriptors_lock.acquire, after_in_parent=descriptors_lock.release, after_in_child=descriptors_lock.release
)


def create_file(path: str) -> None:
    """Create an empty private file, unless the file exists."""
    with descriptors_lock, suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, FILE_MODE))


def create_folder(path: str) -> None:
    """Create a private folder and its missing parents. `os.makedirs` would apply the mode to the last one only."""
    if not os.path.lexists(parent := os.path.dirname(os.path.abspath(path))):
        create_folder(parent)
    os.makedirs(path, _FOLDER_MODE, exist_ok=True)


def restrict_if_public(path: str) -> bool:
    """Remove the permissions of "others" from a file that we own, and return whether it had any.

    The group keeps its permissions only if it may write, since nodes of other users in that group may then share the
    file.
    """
    with suppress(OSError):  # The file may be missing, or on a file system that has no modes.
        status = os.stat(path)
        if status.st_mode & stat.S_IRWXO and status.st_uid == os.geteuid():
            kept = stat.S_IRWXU | (stat.S_IRWXG if status.st_mode & stat.S_IWGRP else 0)
            os.chmod(path, status.st_mode & kept)
            return True
    return False


def copy_permissions(old: os.stat_result, path: str) -> None:
    """Give a private file the group and mode of the file that it replaces, without the permissions of "others"."""
    with suppress(OSError):  # If the group cannot be set, the file stays private rather than open to another group.
        os.chown(path, -1, old.st_gid)
        os.chmod(path, stat.S_IMODE(old.st_mode) & ~stat.S_IRWXO)
