"""Tells whether a machine still folds a log as it did when a snapshot was taken."""

import hashlib
import inspect
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import msgspec

from ...fsm.machine import Machine

_known = WeakKeyDictionary[Machine[Any], str]()


def fingerprint(machine: Machine[Any]) -> str:
    """Of its table, its data's fields, and the text of the functions that run again on replay.

    Users' snapshots hold it, so it may never change for the same machine.
    """
    if machine.is_built_in:  # Its snapshots are part of the log's format, so every later release loads them.
        return "built-in"
    if machine not in _known:
        rows = [
            (r.sources, r.event.__struct_config__.tag, r.verdict, r.targets, r.when, r.apply, r.choose, r.failure)
            for r in machine.edges
        ]
        states = sorted((state.name, state.final, state.tombstone) for state in machine.states.values())
        fields = [field.encode_name for field in msgspec.structs.fields(machine.initial_data)]
        defaults = [_text(value) for value in msgspec.structs.astuple(machine.initial_data)]
        closing = (machine.keep_open, machine.shed)
        parts = (states, fields, defaults, [list(map(_text, row)) for row in (*rows, closing)])
        _known[machine] = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return _known[machine]


def _text(part: object) -> str:
    """The same in any process and any version of Python."""
    if isinstance(part, partial):
        bound = cast(Any, part)
        return repr([*map(_text, (bound.func, *bound.args, *bound.keywords.values())), *bound.keywords])
    if isinstance(part, set | frozenset):
        return repr(sorted(map(repr, cast(Any, part))))
    if not callable(part):
        return repr(part).partition(" at 0x")[0]
    try:
        return "".join(_source(part).split())
    except (OSError, TypeError):  # typed at a prompt, or written in C
        return getattr(part, "__name__", type(part).__name__)


def _source(function: Any) -> str:
    if getattr(function, "__name__", None) != "<lambda>":
        return inspect.getsource(function)
    code = function.__code__  # of a lambda, inspect may give only the first line
    last_line = max(end or 0 for _, end, _, _ in code.co_positions())
    return "".join(inspect.findsource(function)[0][code.co_firstlineno - 1 : last_line])
