"""Makes users' text safe to store in a log and to print on a terminal."""

from .event import Failure

_MAX_MESSAGE_CHARS = 4096


def failure_from(error: BaseException) -> Failure:
    """Return the failure that records an exception from a user's code."""
    return Failure("exception", loggable(f"{type(error).__name__}: {error}"))


def loggable(message: object) -> str:
    """Return the message as text that a log can hold: truncated, and with lone surrogates escaped.

    An error message may contain surrogates if it quotes a file name.
    """
    return str(message)[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Return the text with its unprintable characters escaped, so that it cannot send control codes to a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
