"""Tells whether a machine still folds a log as it did when a snapshot was taken."""

import hashlib
import inspect
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import msgspec

from ..fsm.builtin import BUILT_IN
from ..fsm.machine import Machine

_known = WeakKeyDictionary[Machine[Any], str](dict.fromkeys(BUILT_IN, "built-in"))
"""Our own snapshots are part of the log's format, so every later version takes them."""


def fingerprint(machine: Machine[Any]) -> str:
    """Of its table, its data's fields, and the text of the functions that run again on replay.

    Users' snapshots hold it, so it may never change for the same machine.
    """
    if machine not in _known:
        rows = [
            (r.sources, r.event.__struct_config__.tag, r.verdict, r.targets, r.when, r.apply, r.choose, r.failure)
            for r in machine.edges
        ]
        states = sorted((state.name, state.final, state.tombstone) for state in machine.states.values())
        fields = [field.encode_name for field in msgspec.structs.fields(machine.blank)]
        defaults = [_text(value) for value in msgspec.structs.astuple(machine.blank)]
        closing = (
            machine.keep_open,
            machine.shed,
            machine.survives_restart,
            machine.tombstone_s,
            machine.max_tombstones,
        )
        parts = (states, fields, defaults, [list(map(_text, row)) for row in (*rows, closing)])
        _known[machine] = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return _known[machine]


def _text(part: object) -> str:
    """The same in any process and any version of Python."""
    if isinstance(part, partial):
        return _text(cast(Any, part).func)
    if isinstance(part, set | frozenset):
        return repr(sorted(map(repr, cast(Any, part))))
    if not callable(part):
        return repr(part).partition(" at 0x")[0]
    try:
        return "".join(inspect.getsource(part).split())
    except (OSError, TypeError):  # typed at a prompt, or written in C
        return getattr(part, "__name__", type(part).__name__)
