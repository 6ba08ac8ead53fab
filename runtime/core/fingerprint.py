"""A machine's fingerprint, which shows whether it still replays a log as it did when a snapshot was taken."""

import hashlib
import inspect
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import msgspec

from ...fsm.machine import Machine

_fingerprints = WeakKeyDictionary[Machine[Any], str]()


def fingerprint(machine: Machine[Any]) -> str:
    """Return a hash of the machine's table, its data's fields, and the source of the functions that run on replay.

    Users' snapshots hold it, so the result for a given machine must never change.
    """
    if machine.is_built_in:  # Its snapshots are part of the log's format, so every later release loads them.
        return "built-in"
    if machine not in _fingerprints:
        rows = [
            (r.sources, r.event.__struct_config__.tag, r.verdict, r.targets, r.when, r.apply, r.choose, r.failure)
            for r in machine.edges
        ]
        states = sorted((state.name, state.final, state.tombstone) for state in machine.states.values())
        fields = [field.encode_name for field in msgspec.structs.fields(machine.initial_data)]
        defaults = [_stable_text(value) for value in msgspec.structs.astuple(machine.initial_data)]
        closing = (machine.keep_open, machine.shed)
        parts = (states, fields, defaults, [list(map(_stable_text, row)) for row in (*rows, closing)])
        _fingerprints[machine] = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return _fingerprints[machine]


def _stable_text(part: object) -> str:
    """Return a text for a value or a function that is the same in any process and any version of Python."""
    if isinstance(part, partial):
        bound = cast(Any, part)
        return repr([*map(_stable_text, (bound.func, *bound.args, *bound.keywords.values())), *bound.keywords])
    if isinstance(part, set | frozenset):
        return repr(sorted(map(repr, cast(Any, part))))
    if not callable(part):
        return repr(part).partition(" at 0x")[0]
    try:
        return "".join(_source(part).split())
    except (OSError, TypeError):  # The function was typed at a prompt, or is written in C.
        return getattr(part, "__name__", type(part).__name__)


def _source(function: Any) -> str:
    if getattr(function, "__name__", None) != "<lambda>":
        return inspect.getsource(function)
    code = function.__code__  # For a lambda, `inspect.getsource` may give only the first line.
    last_line = max(end or 0 for _, end, _, _ in code.co_positions())
    return "".join(inspect.findsource(function)[0][code.co_firstlineno - 1 : last_line])
