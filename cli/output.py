"""Prints results to standard output, and errors and warnings to standard error."""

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
    """Bad input. `main` prints the message on one line and exits with status 2."""


class LogFormatter(logging.Formatter):
    """Escapes the control characters in a node's warnings, since peers choose their own names."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, record.message.split("\n")))


@contextmanager
def without_logging() -> Generator[None]:
    """Disable logging in the block, since simulated nodes would report each simulated failure of their logs."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def print_error(message: str) -> None:
    print(f"kvratchet: {printable(message)}", file=sys.stderr)


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(result, indent=2))


def counts_text(by_name: Mapping[str, int]) -> str:
    """Format counts on one line, as in "3 done, 1 failed"."""
    return ", ".join(f"{count:,} {printable(name)}" for name, count in by_name.items())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = ()) -> None:
    """Print a table with its first column aligned left and the others right. `notes[i]` is appended to `rows[i]`."""
    lines = [header, *([printable(figure_text(cell)) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for (label, *cells), note in zip_longest(lines, ["", *notes], fillvalue=""):
        print("  ".join([label.ljust(first), *map(str.rjust, cells, widths), note]).rstrip())
