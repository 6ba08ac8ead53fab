"""What becomes of a process's open nodes when it exits, when it forks, and when it drops one."""

import atexit
import ctypes
import os
import sys
import threading
import weakref

from .lifetime import Lifetime

_AFTER_OTHER_FINALIZERS = -1000

_nodes = weakref.WeakSet[Lifetime]()
"""Weak references suffice, because an open node's threads keep its host and its lifetime alive."""
_lock = threading.RLock()
_finalizer_pid = 0


def track(node: object, lifetime: Lifetime) -> None:
    """Sees to it that a live node is closed, and its log written, even if its owner never closes it."""
    weakref.finalize(node, lifetime.note_dropped).atexit = False
    with _lock:
        _nodes.add(lifetime)
        _close_when_child_ends()


def _close_all() -> None:
    with _lock:
        lifetimes = list(_nodes)
    for lifetime in lifetimes:
        lifetime.close_unasked()


def _close_when_child_ends() -> None:
    """A child that `multiprocessing` has forked ends with `os._exit`, and so runs no `atexit` handler."""
    global _finalizer_pid
    util = sys.modules.get("multiprocessing.util")
    if util is not None and sys.modules["multiprocessing"].parent_process() and _finalizer_pid != os.getpid():
        _finalizer_pid = os.getpid()
        util.Finalize(None, _close_after_other_threads, exitpriority=_AFTER_OTHER_FINALIZERS)


def _close_after_other_threads() -> None:
    """Finalizers run before the child waits for its threads, which may still be using their nodes."""

    def running() -> list[threading.Thread]:
        ours = (threading.current_thread(), threading.main_thread())
        return [thread for thread in threading.enumerate() if not thread.daemon and thread not in ours]

    def close_last() -> None:
        while threads := running():
            threads[0].join()
        _close_all()

    if running():
        threading.Thread(target=close_last, name="kvratchet-close", daemon=False).start()
    else:
        _close_all()


def _disown_all() -> None:
    """A forked child has its parent's sockets and files but none of its threads, so it must leave them alone."""
    global _lock
    _lock = threading.RLock()
    for lifetime in list(_nodes):
        lifetime.host.disown()
        # If the child freed its copy of a SQLite connection, even at exit, that could damage the parent's log.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lifetime))
    _nodes.clear()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
