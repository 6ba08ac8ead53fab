"""Opening the files that users bring, and saying what is wrong with them."""

import os
from collections.abc import Iterator


class InputError(ValueError):
    def __init__(self, path: str | os.PathLike[str], line: int | None, cause: str) -> None:
        super().__init__(f"{os.fspath(path)}{'' if line is None else f':{line}'}: {cause}")


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield from file
    except OSError as error:
        raise InputError(path, None, error.strerror or str(error)) from None
    except UnicodeDecodeError:
        raise InputError(path, None, "it is not UTF-8 text; save it as that") from None
