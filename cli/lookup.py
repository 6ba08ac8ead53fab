"""Finds the machine, policy or other object that an argument names. Each function raises `UsageError` on failure."""

import os
import sys
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, cast

from ..fsm.machine import Machine
from ..fsm.serving.policies import POLICIES, Candidate, Demand, Policy
from ..runtime.services import BUILT_IN
from .output import UsageError


def find_machine(name: str) -> Machine[Any]:
    """Return the built-in machine of that name, or the user's machine at `module:name`."""
    found = _find("machine", name, {machine.name: machine for machine in BUILT_IN})
    if not isinstance(found, Machine):
        raise UsageError(f"{name} is a {type(found).__name__}, not a Machine")
    return cast(Machine[Any], found)


def find_policy(name: str) -> Policy:
    """Return the built-in routing policy of that name, or the user's function at `module:name`."""
    found = _find("policy", name, POLICIES)
    if not callable(found):
        raise UsageError(f"{name} is a {type(found).__name__}, not a function")
    return cast(Policy, found)


def _find(kind: str, name: str, built_in: Mapping[str, object]) -> object:
    """Return the built-in object of that name, or import a `module:name`."""
    if ":" in name:
        return import_object(name)
    if name not in built_in:
        raise UsageError(f"no {kind} {name!r}: there are {', '.join(built_in)}, and module:name for your own")
    return built_in[name]


class _PolicyByName:
    """A policy that is pickled as its name, so that it reaches other processes even if it is a closure."""

    def __init__(self, name: str) -> None:
        self.__name__, self.__wrapped__ = name, find_policy(name)

    def __call__(self, workers: Sequence[Candidate], demand: Demand) -> Candidate:
        return self.__wrapped__(workers, demand)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PolicyByName, (self.__name__,)


def policy_or_name(name: str) -> Policy | str:
    """Return a user's policy in a picklable form. A built-in policy stays a name, to get the scenario's weights."""
    return name if name in POLICIES else _PolicyByName(name)


def import_object(name: str) -> object:
    """Import `module:name`, looking in the current folder too."""
    sys.path.append(os.getcwd())
    try:
        return resolve_name(name)
    except Exception as error:
        raise UsageError(f"{name}: {type(error).__name__}: {error}") from None
