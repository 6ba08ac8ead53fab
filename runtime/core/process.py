"""Closes a process's open nodes when it exits or drops them, and disowns them in a forked child."""

import atexit
import ctypes
import os
import sys
import threading
import weakref

from .lifetime import Lifetime

_AFTER_OTHER_FINALIZERS = -1000

_nodes = weakref.WeakSet[Lifetime]()
"""The open nodes. Weak references suffice, because an open node's threads keep its host and its lifetime alive."""
_lock = threading.RLock()
_finalizer_pid = 0


def track(node: object, lifetime: Lifetime) -> None:
    """Make sure that a live node is closed, and its log written, even if its owner never closes it."""
    weakref.finalize(node, lifetime.on_garbage_collected).atexit = False
    with _lock:
        _nodes.add(lifetime)
        _close_when_child_ends()


def _close_all() -> None:
    with _lock:
        lifetimes = list(_nodes)
    for lifetime in lifetimes:
        lifetime.close_automatically()


def _close_when_child_ends() -> None:
    """Register a finalizer if this is a child of `multiprocessing`, which ends without running `atexit` handlers."""
    global _finalizer_pid
    util = sys.modules.get("multiprocessing.util")
    if util is not None and sys.modules["multiprocessing"].parent_process() and _finalizer_pid != os.getpid():
        _finalizer_pid = os.getpid()
        util.Finalize(None, _close_after_other_threads, exitpriority=_AFTER_OTHER_FINALIZERS)


def _close_after_other_threads() -> None:
    """Close every node once the child's other threads have ended. Finalizers run while those may still use a node."""

    def running() -> list[threading.Thread]:
        exempt = (threading.current_thread(), threading.main_thread())
        return [thread for thread in threading.enumerate() if not thread.daemon and thread not in exempt]

    def close_last() -> None:
        while threads := running():
            threads[0].join()
        _close_all()

    if running():
        threading.Thread(target=close_last, name="kvratchet-close", daemon=False).start()
    else:
        _close_all()


def _disown_all() -> None:
    """Disown every node in a forked child, which has its parent's sockets and files but none of its threads."""
    global _lock
    _lock = threading.RLock()
    for lifetime in list(_nodes):
        lifetime.host.disown()
        # If the child freed its copy of a SQLite connection, even at exit, that could damage the parent's log.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lifetime))
    _nodes.clear()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
