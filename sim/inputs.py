"""Opens users' input files, and reports what is wrong with them."""

import difflib
import gzip
import io
import os
import zlib
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import TextIO

from ..events.errors import KvratchetError
from ..events.log.locations import display_location

File = str | os.PathLike[str]

MAX_SETTINGS_CHARACTERS = 16_000_000


class InputError(KvratchetError, ValueError):
    """A trace, a scenario or a model's config cannot be used.

    The message has the form `FILE:LINE: CAUSE`, without the line if none is at fault.
    """

    def __init__(self, path: File, line: int | None, cause: str) -> None:
        super().__init__(display_location(path), line, cause)

    def __str__(self) -> str:
        path, line, cause = self.args
        return f"{path}{'' if line is None else f':{line}'}: {cause}"


@contextmanager
def open_text(path: File) -> Generator[TextIO]:
    """Open a UTF-8 file, as gzip if its name ends in `.gz`. Errors in opening or reading become `InputError`."""
    try:
        with (gzip.open if os.fspath(path).lower().endswith(".gz") else open)(path, "rb") as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(path, None, getattr(error, "strerror", None) or str(error)) from None
    except UnicodeDecodeError:
        raise InputError(
            path, None, "it is not UTF-8 text; save it as that, or end its name in .gz if gzipped"
        ) from None


def read_settings(path: File) -> str:
    """Return the whole text of a scenario or a model's config."""
    with open_text(path) as file:
        text = file.read(MAX_SETTINGS_CHARACTERS + 1)
    if len(text) > MAX_SETTINGS_CHARACTERS:
        limit = f"a scenario or a model's config has at most {MAX_SETTINGS_CHARACTERS:,} characters"
        raise InputError(path, None, f"{limit}, and this file has more")
    return text


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean X?" for the choice closest to a misspelt word, or "" if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
