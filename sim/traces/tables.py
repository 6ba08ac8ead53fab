"""Reads the rows of a CSV or JSON file one at a time, and recognises the file's format from its fields."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple, cast

from ..inputs import File, InputError
from .formats import Format, normalise_name, recognise, why_unrecognised
from .lines import MAX_ROW_CHARACTERS, Lines, check_row, whole_text

MAX_TITLE_LINES = 100
MAX_TITLE_CHARACTERS = 1_000_000
_DELIMITERS = ",;\t|"
_SUMMARIES = ("total", "totals", "subtotal", "grand total", "average")
"""The labels of a spreadsheet's summary rows."""
_NUMBER = re.compile(r"\s*\d[\d.,\s]*")

Row = tuple[int, Sequence[Any]]
"""A line number, and a value or None for each of the format's fields."""


class Table(NamedTuple):
    """A file whose format has been recognised, with its rows still to be read."""

    format: Format
    delimiter: str
    rows: Iterator[Row]


def csv_table(path: File, head: list[tuple[int, str]], rest: Lines, formats: Sequence[Format]) -> Table:
    """Find the header and delimiter of a CSV file, and return its table.

    `head` holds the file's first lines, which include the header. Lines above the header are skipped as a title.
    """
    csv.field_size_limit(max(2 * MAX_ROW_CHARACTERS, csv.field_size_limit()))  # A column may hold whole prompts.
    short = [(at, line) for at, (_, line) in enumerate(head) if len(line) <= MAX_TITLE_CHARACTERS]
    headers = [(at, d, _split(line, d)) for at, line in short for d in _DELIMITERS if d in line]
    for at, delimiter, fields in headers:
        if format := recognise(fields, formats):
            for number, line in head[:at]:
                if sum(bool(_NUMBER.fullmatch(cell)) for cell in _split(line, delimiter)) >= 2:
                    raise InputError(path, number, f"this row stands above the header, which is on line {head[at][0]}")
            columns = _columns(path, head[at][0], fields, format)
            lines = (line for _, line in chain(head[at + 1 :], rest))
            return Table(format, delimiter, _csv_rows(path, lines, head[at][0], delimiter, fields, columns))
    if not headers:
        raise InputError(path, head[0][0], "it is not CSV with a header, JSON Lines or a kvratchet log")
    at, _, fields = max(headers, key=lambda header: sum(bool(cell.strip()) for cell in header[2]))
    raise InputError(path, head[at][0], why_unrecognised([field.strip() for field in fields], formats))


def json_table(path: File, objects: Iterator[tuple[int, dict[str, Any]]], formats: Sequence[Format]) -> Table:
    """Recognise the format from the first JSON object, and return the table. Nested fields are named with dots."""
    head = list(islice(objects, 1))
    if not head:
        raise InputError(path, None, "it holds no requests")
    fields = list(_flatten(head[0][1]))
    if not (format := recognise(fields, formats)):
        raise InputError(path, head[0][0], why_unrecognised(fields, formats))
    return Table(format, ",", _json_rows(path, chain(head, objects), format))


def json_objects(path: File, lines: Lines) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each JSON object of the file with its line number.

    The file is JSON Lines, a single object, or an array of objects. An entry's position in an array counts as its line.
    """
    first_number, first = next(lines)
    if first.strip() == "{" or first.lstrip().startswith("["):
        whole = _decode_json(
            path, first_number, whole_text(path, first_number, chain([first], (line for _, line in lines)))
        )
        values = enumerate(cast(list[Any], whole) if isinstance(whole, list) else [whole], 1)
    else:
        rows = ((number, line.strip("\ufeff \t\n")) for number, line in chain([(first_number, first)], lines))
        values = ((number, _decode_json(path, number, line)) for number, line in rows if line and line[0] != "#")
    for number, value in values:
        if not isinstance(value, dict):
            raise InputError(path, number, f"a row is a JSON object, not {value!r:.40}")
        yield number, value


def _decode_json(path: File, line: int, text: str) -> Any:
    try:
        return json.loads(text)  # Unlike msgspec, this accepts the NaN and lone surrogates that Python writes.
    except json.JSONDecodeError as error:
        cause = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
        raise InputError(path, line + error.lineno - 1, cause) from None
    except (ValueError, RecursionError):
        raise InputError(path, line, "its JSON is nested too deeply, or has too long a number") from None


def _json_rows(path: File, objects: Iterable[tuple[int, dict[str, Any]]], format: Format) -> Iterator[Row]:
    @lru_cache(maxsize=64)
    def keys_among(fields: tuple[str, ...]) -> list[Any]:
        return [None if at is None else fields[at] for at in _columns(path, number, fields, format)]

    is_nested = any("." in field for field in format.fields.values())
    for number, row in objects:
        flat = _flatten(row) if is_nested else row
        yield number, [flat.get(key) for key in keys_among(tuple(flat))]


def _flatten(row: dict[str, Any], depth: int = 8) -> dict[str, Any]:
    """Return the row with nested objects replaced by dotted keys, such as `usage.prompt_tokens`."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict) and depth:
            flat |= {f"{key}.{inner}": each for inner, each in _flatten(cast(Any, value), depth - 1).items()}
        else:
            flat[key] = value
    return flat


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _columns(path: File, line: int, fields: Sequence[str], format: Format) -> list[int | None]:
    """Return the index in `fields` of each of the format's fields, or None for one that is absent."""
    names, columns = list(map(normalise_name, fields)), list[int | None]()
    for field in format.fields.values():
        if names.count(normalise_name(field)) > 1:
            raise InputError(path, line, f"there are several fields named {field!r}")
        columns.append(names.index(normalise_name(field)) if normalise_name(field) in names else None)
    return columns


def _csv_rows(
    path: File, lines: Iterable[str], header_line: int, delimiter: str, header: list[str], columns: list[int | None]
) -> Iterator[Row]:
    """Yield the rows below the header, skipping empty rows, comments and repeated headers."""
    # A strict reader refuses spaces after a closing quote, so they are removed first.
    padded = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    row_characters = 0

    def counted() -> Iterator[str]:
        nonlocal row_characters
        for line in lines:
            row_characters += len(line)  # A quoted cell may span any number of lines.
            if row_characters > MAX_ROW_CHARACTERS:
                check_row(path, number, row_characters)
            yield padded.sub('"', line) if '" ' in line else line

    # Unless the reader is strict, a quote that is never closed takes the rest of the file into one cell.
    reader = csv.reader(counted(), delimiter=delimiter, skipinitialspace=True, strict=True)
    number, width, names = header_line + 1, len(header), list(map(normalise_name, header))
    try:
        for cells in reader:
            first = cells[0].lstrip("\ufeff ") if cells else ""
            # The header repeats where files were concatenated.
            is_header = not first[:1].isdecimal() and list(map(normalise_name, cells)) == names
            # A row with numbers is not a comment, because a spreadsheet's #N/A begins with # too.
            is_comment = first.startswith("#") and not any(_NUMBER.fullmatch(cell) for cell in cells)
            if is_comment and header_line + reader.line_num > number:
                raise csv.Error("this comment would take in the lines below it")
            if (first or "".join(cells).strip()) and not (is_header or is_comment):
                if 0 not in columns and first.strip(" :").casefold() in _SUMMARIES:
                    raise InputError(path, number, f"a row that begins with {first!r} is no request: remove it")
                if len(cells) != width:
                    if "".join(cells[width:]).strip() or (len(cells) < width and header[len(cells)].strip()):
                        raise InputError(path, number, f"it has {len(cells)} cells, and the header has {width}")
                    cells += [""] * (width - len(cells))
                yield number, [None if at is None else cells[at] for at in columns]
            number, row_characters = header_line + reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(path, number, f"its quotes do not pair up: {error}") from None
