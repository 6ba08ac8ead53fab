"""Reports a missing optional dependency, with the command that installs it."""

from collections.abc import Generator
from contextlib import contextmanager

from .errors import KvratchetError


class MissingExtraError(KvratchetError, ModuleNotFoundError):
    """A feature needs a package from an extra that is not installed."""


@contextmanager
def from_extra(extra: str, feature: str) -> Generator[None]:
    """Turn an `ImportError` in the block into a `MissingExtraError` that names the feature and its extra."""
    try:
        yield
    except ImportError as error:
        message = f"{feature} needs {error.name or 'an extra'}: run pip install 'kvratchet[{extra}]'"
        raise MissingExtraError(message, name=error.name) from error
