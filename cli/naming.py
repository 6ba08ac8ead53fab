"""Finding the machine or the policy that an argument names."""

import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any, cast

from ..fsm.machine import Machine
from ..fsm.serving.policies import POLICIES, Candidate, Demand, Policy
from ..runtime.services import BUILT_IN
from .output import UsageError


def find_machine(name: str) -> Machine[Any]:
    built_in = {machine.name: machine for machine in BUILT_IN}
    if ":" not in name:
        if name not in built_in:
            raise UsageError(f"no machine {name!r}: there are {', '.join(built_in)}, and module:name for your own")
        return built_in[name]
    found = imported(name)
    if not isinstance(found, Machine):
        raise UsageError(f"{name} is a {type(found).__name__}, not a Machine")
    return cast(Machine[Any], found)


def find_policy(name: str) -> Policy:
    if ":" not in name:
        if name not in POLICIES:
            raise UsageError(f"no policy {name!r}: there are {', '.join(POLICIES)}, and module:name for your own")
        return POLICIES[name]
    found = imported(name)
    if not callable(found):
        raise UsageError(f"{name} is a {type(found).__name__}, not a function")
    return cast(Policy, found)


class _Named:
    """A policy that reaches other processes by its name, since a closure cannot be pickled."""

    def __init__(self, name: str) -> None:
        self.__name__, self.__wrapped__ = name, find_policy(name)

    def __call__(self, workers: Sequence[Candidate], demand: Demand) -> Candidate:
        return self.__wrapped__(workers, demand)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Named, (self.__name__,)


def policy_or_name(name: str) -> Policy | str:
    """A built-in one stays a name, so that it gets a scenario's weights."""
    return name if name in POLICIES else _Named(name)


def imported(name: str) -> object:
    sys.path.append(os.getcwd())
    try:
        return resolve_name(name)
    except Exception as error:
        raise UsageError(f"{name}: {type(error).__name__}: {error}") from None
