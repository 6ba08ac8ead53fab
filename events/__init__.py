"""What is said and remembered: events, records and the log that holds them."""

from .errors import KvratchetError
from .event import Event, Failure, Message
from .log.reading import read_log
from .log.store import LogError
from .record import Record

__all__ = ["Event", "Failure", "KvratchetError", "LogError", "Message", "Record", "read_log"]
