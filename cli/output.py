"""Results go to standard output; everything else goes to standard error."""

import json
import sys
from collections.abc import Mapping

from ..sim.story import printable


class UsageError(Exception):
    """Bad input, told in one line."""


def complain(message: str) -> None:
    print(f"kvratchet: {printable(message)}", file=sys.stderr)


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(result, indent=2))


def counts(by_name: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {printable(name)}" for name, count in by_name.items())
