"""Users' text, made safe for a log and for a terminal."""

from .event import Failure

_LONGEST_MESSAGE = 4096


def failure_from(error: BaseException) -> Failure:
    return Failure("exception", loggable(f"{type(error).__name__}: {error}"))


def loggable(message: object) -> str:
    """Cut to length. An error may quote a file name with lone surrogates, which a log cannot hold."""
    return str(message)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Users' text must not reach a terminal as control codes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
