"""Writes the files that the planning commands produce, and refuses to replace any file that holds the user's work.

A command may replace only its own earlier result. To tell that from an edited copy, a scenario or a file of constants
has a line with a checksum of its other lines.
"""

import json
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ..events.log.locations import is_url
from ..sim.planning.summary import REQUEST_KEYS
from .output import UsageError

_INPUTS = ("trace", "config", "runs", "model", "constants")
_OUTPUTS = ("log", "requests", "report", "out")
_LARGEST_TEXT_BYTES = 200_000_000
"""A larger file is no result of ours, and is not read to find that out."""
_REPORT_HEAD_BYTES = 4096


class _Text(NamedTuple):
    """A kind of result that has room for a checksum."""

    name: str
    checksum_line: str
    """A line that the format's readers ignore, with `{}` for the checksum."""
    lines_above: int
    """How many lines of the text must stay above that line."""

    def write(self, path: str, text: str) -> None:
        _check_replaceable(path, self)  # Again, since the file may have been edited during the run.
        Path(path).write_bytes(self._with_checksum(text.encode(errors="replace")))

    def is_unedited(self, path: str) -> bool:
        if os.path.getsize(path) > _LARGEST_TEXT_BYTES:
            return False
        content = Path(path).read_bytes()
        return self._with_checksum(content) == content

    def _with_checksum(self, content: bytes) -> bytes:
        content = self._without_checksum(content)  # A calibrated scenario keeps the comments of its source.
        *above, rest = content.split(b"\n", self.lines_above)
        return b"\n".join([*above, self.checksum_line.format(sha256(content).hexdigest()[:16]).encode(), rest])

    def _without_checksum(self, content: bytes) -> bytes:
        line = "[0-9a-f]{16}".join(map(re.escape, self.checksum_line.split("{}")))
        return re.sub(rf"(?m)^{line}\r?\n".encode(), b"", content)


class _Report:
    """An HTML page. People read these and do not edit them, so one is recognised by its title."""

    name = "report"

    def write(self, path: str, page: str) -> None:
        _check_replaceable(path, self)
        Path(path).write_text(page, encoding="utf-8", errors="replace")

    def is_unedited(self, path: str) -> bool:
        with open(path, "rb") as file:
            return b"\n<title>kvratchet: " in file.read(_REPORT_HEAD_BYTES)


class _Requests:
    """The rows of `sim --requests`. JSON Lines has no room for a checksum, so these are recognised by their form."""

    name = "list of requests"

    def write(self, path: str, rows: Iterable[Mapping[str, object]]) -> None:
        _check_replaceable(path, self)
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def is_unedited(self, path: str) -> bool:
        """Return whether the rows have our keys, spacing and order, with no id missing between them."""
        ids, last_line = list[int](), 0
        with open(path, "rb") as file:
            for text in iter(lambda: file.readline(_LARGEST_TEXT_BYTES), b""):
                try:
                    row = json.loads(text)
                    if tuple(row) != REQUEST_KEYS or f"{json.dumps(row)}\n".encode() != text or row["line"] < last_line:
                        return False
                except (ValueError, TypeError, RecursionError):
                    return False
                ids.append(row["id"])
                last_line = row["line"]
        return all(type(id) is int for id in ids) and sorted(ids) == list(range(len(ids)))


SCENARIO = _Text("scenario", "# Written by kvratchet, with checksum {}.", 0)
REPORT = _Report()
CONSTANTS = _Text("file of constants", ' "checksum": "{}",', 1)
REQUESTS = _Requests()
_OUT_OF = {"plan": SCENARIO, "calibrate": SCENARIO, "fit": CONSTANTS, "report": REPORT}


def check_outputs(arguments: Namespace) -> None:
    """Raise `UsageError` unless each output file can be written without replacing an input or other work."""
    given = {name: path for name in (*_INPUTS, *_OUTPUTS) if (path := getattr(arguments, name, None))}
    for pair in combinations(given, 2):
        if _is_same_file(*(given[name] for name in pair)):
            names = (f"the {name}" if name in ("trace", "runs") else f"--{name}" for name in pair)
            raise UsageError(f"{' and '.join(names)} must be different files")
    if "out" in given and any(_is_same_file(log, given["out"]) for log in getattr(arguments, "logs", ())):
        raise UsageError(f"{given['out']}: it is one of the logs")
    # A log is not checked further, because the simulator itself replaces only the log of a simulation.
    kinds = {"requests": REQUESTS, "report": REPORT, "out": _OUT_OF.get(arguments.command)}
    for name, path in given.items():
        if name in _OUTPUTS and not (name == "log" and is_url(path)):
            where = path if os.path.exists(path) else os.path.dirname(path) or "."
            if os.path.isdir(path) or not os.access(where, os.W_OK):
                raise UsageError(f"{path}: it is a folder, or its folder is missing or cannot be written")
            if kind := kinds.get(name):
                _check_replaceable(path, kind)


def _is_same_file(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _check_replaceable(path: str, kind: _Text | _Report | _Requests) -> None:
    """Raise `UsageError` if writing there could lose anything. It cannot in an empty file, a pipe or a terminal."""
    if os.path.isfile(path) and os.path.getsize(path) and not kind.is_unedited(path):
        cause = f"it has been edited, or is not a {kind.name} that kvratchet wrote"
        raise UsageError(f"{path} is not replaced, because {cause}: choose another name, or move the file")
