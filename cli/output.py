"""Results go to standard output; everything else goes to standard error."""

import json
import logging
import sys
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest

from ..events.errors import KvratchetError
from ..events.text import printable
from ..sim.figures import figure_text


class UsageError(KvratchetError):
    """Bad input, told in one line."""


@contextmanager
def without_logging() -> Generator[None]:
    """Simulated nodes would report each simulated failure of their logs."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def complain(message: str) -> None:
    print(f"kvratchet: {printable(message)}", file=sys.stderr)


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(result, indent=2))


def counts(by_name: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {printable(name)}" for name, count in by_name.items())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = ()) -> None:
    """The first column is set to the left, and the others to the right. A note follows its row."""
    lines = [header, *([printable(figure_text(cell)) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for (label, *cells), note in zip_longest(lines, ["", *notes], fillvalue=""):
        print("  ".join([label.ljust(first), *map(str.rjust, cells, widths), note]).rstrip())
