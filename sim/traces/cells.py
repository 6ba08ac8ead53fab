"""Parses the cells of a trace: token counts, times and block ids.

A bad cell raises `ValueError`. Its message completes a sentence that begins "FIELD is VALUE, ".
"""

import math
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, cast

from xxhash import xxh3_64_intdigest

from .formats import UNITS_PER_S
from .trace import MAX_THINK_S, MAX_TOKENS

_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.'\s])\d{3}(?:(?P=mark)\d{3})*(?!(?P=mark))(?:[.,]\d+)?")
"""A number with thousands separators, such as 1,234,567.8."""
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""A number such as 1,234, whose mark may be a decimal mark or a thousands separator."""
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_LOCAL_DATE = re.compile(r"\d[-/.]\w+[-/.]\d|\d:\d\d")
"""Matches part of a date or a time of day in a spreadsheet's local format, such as 3/14/2025 9:00:01 AM."""
_SHORT_SCIENTIFIC = re.compile(r"\d([.,]\d{1,6})?[eE]\+?\d+")
"""A number such as 1.74194E+12. As a Unix time, it has too few digits to tell one minute from the next."""
_EARLIEST_UNIX_TIME_S = 1e9
AMBIGUOUS_ADVICE = "which may have a decimal mark or a thousands separator: save the file without the latter"
_PLACEHOLDERS = ("", "null", "none", "nan", "n/a", "na")


def is_missing(value: Any) -> bool:
    """Return whether a cell is empty, or holds a placeholder such as null or N/A."""
    return value is None or (not isinstance(value, list) and str(value).strip().lower() in _PLACEHOLDERS)


class CellParser:
    """Parses the cells of one file, and remembers how it read the commas and points in their numbers.

    The file's delimiter decides how an ambiguous mark is read. Times are counted from the first time parsed.
    """

    def __init__(self, delimiter: str, unit: str | None) -> None:
        self._delimiter = delimiter
        self._unit = unit
        self.origin: Any = None
        """The first time that was parsed, as the file gives it: a number or a date."""
        self.reach: float = 0
        """How far any numeric time was from `origin`, in the file's own numbers."""
        self.line = 0
        """The line being parsed. The caller keeps it up to date."""
        self._confirmed: set[tuple[str, bool]] = set()
        """Each mark seen in an unambiguous number, with whether it was a decimal mark there."""
        self._assumed: dict[tuple[str, bool], tuple[int, str]] = {}
        """For each mark and the meaning assumed for it, the line and text of the first ambiguous number."""
        self._times = self._short_times = 0
        """How many times were parsed, and how many of them were Unix times that match `_SHORT_SCIENTIFIC`."""
        self._last_short_time = ""
        self._repeated_short_time: tuple[int, str] | None = None

    def count(self, value: Any) -> int:
        """Parse a count of tokens or images."""
        number = int(value) if type(value) is str and value.isdecimal() else value
        if type(number) is not int:
            if type(value) is str and _AMBIGUOUS_NUMBER.fullmatch(value.strip()):
                if not ("," in value and self._delimiter == ","):
                    raise ValueError(AMBIGUOUS_ADVICE)
                value = value.replace(",", "")
            number = self._number(value)
        if not 0 <= number <= MAX_TOKENS or number % 1:
            raise ValueError(f"not a whole number from 0 to {MAX_TOKENS:,}")
        return int(number)

    def time_s(self, value: Any) -> float:
        """Parse a number or a date, and return the seconds since `origin`."""
        is_date = type(value) is str and _DATE.match(value.lstrip())
        time = _parse_date(value) if is_date else self._numeric_time(value)
        if not (is_date or self._unit):
            raise ValueError(
                "a number, so give its unit (s, ms, us, ns, or d for a spreadsheet's days), as in --map time=FIELD:ms"
            )
        self.origin = time if self.origin is None else self.origin
        try:
            since = time - self.origin
        except TypeError:
            raise ValueError("unlike the first time: all are numbers, dates with a zone, or dates without") from None
        if is_date:
            return since.total_seconds()
        self.reach = max(self.reach, abs(since))
        return since / UNITS_PER_S[self._unit or "s"]

    def think_s(self, unit: str, value: Any) -> float:
        """Parse a think time that is given in `unit`."""
        if not 0 <= (seconds := self._number(value) / UNITS_PER_S[unit]) <= MAX_THINK_S:
            raise ValueError(f"not a time from 0 to {MAX_THINK_S // 86_400} days")
        return seconds

    def turn_id(self, value: Any) -> int:
        """Parse the id of a session or a turn, which may be any text or number. The result is never 0."""
        return xxh3_64_intdigest(str(value).strip().removesuffix(".0").encode(errors="replace")) or 1

    def hashes(self, value: Any) -> list[int]:
        """Parse block ids, given as a JSON list or as text with separators."""
        if type(value) is not list:
            if is_missing(value):
                return []
            if type(value) is not str:
                raise ValueError("not a list of ids")
            value = re.findall(r"[^\s,;|\[\]'\"]+", value)
        return [each if type(each) is int else _parse_id(each) for each in cast(list[Any], value)]

    def ambiguous_numbers(self) -> Iterator[tuple[int, str]]:
        """Yield the line and text of ambiguous numbers that may have been misread. Call it after the last row.

        A reading is rejected if another row contradicts it, or if it is unusual for the file's delimiter and no other
        row confirms it.
        """
        for (mark, is_decimal), where in self._assumed.items():
            is_usual = self._delimiter == "," or (mark == ",") == (self._delimiter == ";")
            if (mark, not is_decimal) in self._confirmed or not (is_usual or (mark, is_decimal) in self._confirmed):
                yield where

    def rounded_time(self) -> tuple[int, str] | None:
        """Return the line and text of a time that a spreadsheet has rounded, or None. Call it after the last row.

        Most times must be short, and one must repeat, because some programs write an exact round number that way too.
        """
        return self._repeated_short_time if 2 * self._short_times > self._times else None

    def _numeric_time(self, value: Any) -> float:
        """Parse a time that is not a date, and record whether it may have been rounded."""
        try:
            time = self._number(value)
        except ValueError:
            is_local = type(value) is str and _LOCAL_DATE.search(value[:60])
            advice = ": format the column as yyyy-mm-dd hh:mm:ss, and export it again" if is_local else ""
            raise ValueError(f"not a number or a date like 2024-05-12 13:00:00.5{advice}") from None
        self._times += 1
        is_unix = type(time) is float and time / UNITS_PER_S[self._unit or "s"] >= _EARLIEST_UNIX_TIME_S
        if is_unix and type(value) is str and _SHORT_SCIENTIFIC.fullmatch(text := value.strip()):
            self._short_times += 1
            if text == self._last_short_time and not self._repeated_short_time:
                self._repeated_short_time = self.line, text
            self._last_short_time = text
        return time

    def _number(self, value: Any) -> float:
        number = _parse_number(self._normalise_marks(value.strip())) if type(value) is str else value
        if type(number) not in (int, float) or not abs(cast(float, number)) < 1e30:
            raise ValueError("not a number")
        return cast(float, number)

    def _normalise_marks(self, text: str) -> str:
        """Remove thousands separators and turn a decimal comma into a point, recording how each mark was read."""
        if _AMBIGUOUS_NUMBER.fullmatch(text):
            is_decimal = not (text[-4] == self._delimiter == ",")
            self._assumed.setdefault((text[-4], is_decimal), (self.line, text))
            return text.replace(",", "." if is_decimal else "")
        if grouped := _GROUPED_NUMBER.fullmatch(text):
            self._confirmed.add((grouped["mark"], False))
            text = text.replace(grouped["mark"], "")
        if "." in text or "," in text:
            self._confirmed.add(("." if "." in text else ",", True))
        return text.replace(",", ".")


def _parse_number(text: str) -> float:
    """Parse a number, or return NaN. Whole numbers stay `int`, because nanoseconds since 1970 do not fit a float."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return math.nan


def _parse_date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip().replace("/", "-").replace(" UTC", "Z"))
    except ValueError:
        raise ValueError("not a date like 2024-05-12 13:00:00.5") from None


def _parse_id(value: Any) -> int:
    """Convert a block id to an integer. Text that is not a number is hashed."""
    if type(value) is float and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if type(value) is not str:
        raise ValueError(f"which has {value!r:.40} where an id is a whole number or text")
    return int(value) if value.isdecimal() else xxh3_64_intdigest(value.encode())
