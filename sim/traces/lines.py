"""Reads a trace's text line by line, and refuses an oversized line or JSON value before it fills the memory."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from ..inputs import File, InputError

MAX_ROW_CHARACTERS = 64_000_000
"""Large enough for a row that holds a whole prompt of several million tokens."""
MAX_ROW_VALUES = 5_000_000
MAX_WHOLE_CHARACTERS = 500_000_000
"""The limit for JSON that is decoded at once: an array of rows, or a vLLM result with a time for each token."""
MAX_WHOLE_VALUES = 50_000_000
_PIECE_CHARACTERS = 2**20
_BEGINS_WHOLE = re.compile(r'\s*(\[\s*\{|\{.{0,100000}?"(input_lens|total_input_tokens)")')
"""Matches the start of JSON that is decoded at once, to which the larger limits apply."""

Lines = Iterator[tuple[int, str]]
"""Pairs of a line number, from 1, and the line's text."""


def numbered_lines(path: File, file: TextIO) -> Lines:
    for number, line in enumerate(iter(lambda: file.readline(_PIECE_CHARACTERS), ""), 1):
        yield number, line if len(line) < _PIECE_CHARACTERS else _read_long_line(path, number, file, line)


def whole_text(path: File, first_line: int, lines: Iterable[str]) -> str:
    """Join the lines of one JSON value. Raises `InputError` if it is too large to decode at once."""
    text, characters, values = io.StringIO(), 0, 0
    for line in lines:
        characters, values = characters + len(line), values + _count_values(line)
        _check_whole(path, first_line, characters, values)
        text.write(line)
    return text.getvalue()


def check_row(path: File, line: int, characters: int, values: int = 0) -> None:
    """Raise `InputError` if a row has too many characters or values."""
    for size, limit, what in ((characters, MAX_ROW_CHARACTERS, "characters"), (values, MAX_ROW_VALUES, "values")):
        if size > limit:
            raise InputError(path, line, f"a row has at most {limit:,} {what}, and this one has more")


def _check_whole(path: File, line: int, characters: int, values: int) -> None:
    for size, limit, what in ((characters, MAX_WHOLE_CHARACTERS, "characters"), (values, MAX_WHOLE_VALUES, "values")):
        if size > limit:
            cause = f"JSON that is read whole has at most {limit:,} {what}: save it as JSON Lines, a request on each"
            raise InputError(path, line, cause)


def _read_long_line(path: File, number: int, file: TextIO, piece: str) -> str:
    """Read the rest of the line that begins with `piece`, checking the limits after each piece."""
    check = _check_whole if _BEGINS_WHOLE.match(piece) else check_row
    pieces, characters, values = list[str](), 0, 0
    while piece:
        pieces.append(piece)
        characters, values = characters + len(piece), values + _count_values(piece)
        check(path, number, characters, values)
        piece = "" if piece.endswith("\n") else file.readline(_PIECE_CHARACTERS)
    return "".join(pieces)


def _count_values(text: str) -> int:
    """Return an upper bound on the number of values in the text.

    Values are limited as well as characters, because a decoded value takes up to 70 bytes however short its text is.
    """
    return sum(map(text.count, ",;\t|:[{"))
