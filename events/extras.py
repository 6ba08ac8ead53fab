"""What is said when a feature's optional dependency is missing."""

from collections.abc import Generator
from contextlib import contextmanager

from .errors import KvratchetError


class MissingExtraError(KvratchetError, ModuleNotFoundError):
    pass


@contextmanager
def from_extra(extra: str, feature: str) -> Generator[None]:
    """Around the imports that need it."""
    try:
        yield
    except ImportError as error:
        message = f"{feature} needs {error.name or 'an extra'}: run pip install 'kvratchet[{extra}]'"
        raise MissingExtraError(message, name=error.name) from error
