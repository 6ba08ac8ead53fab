"""Finding the machine that an argument names."""

import os
import sys
from pkgutil import resolve_name
from typing import Any, cast

from ..fsm.builtin import BUILT_IN
from ..fsm.machine import Machine
from .output import UsageError


def find_machine(name: str) -> Machine[Any]:
    built_in = {machine.name: machine for machine in BUILT_IN}
    if ":" not in name:
        if name not in built_in:
            raise UsageError(f"no machine {name!r}: there are {', '.join(built_in)}, and module:name for your own")
        return built_in[name]
    sys.path.append(os.getcwd())
    try:
        found: object = resolve_name(name)
    except Exception as error:
        raise UsageError(f"{name}: {type(error).__name__}: {error}") from None
    if not isinstance(found, Machine):
        raise UsageError(f"{name} is a {type(found).__name__}, not a Machine")
    return cast(Machine[Any], found)
