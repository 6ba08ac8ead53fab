"""What is said and remembered: events, records and the log that holds them."""

from .event import Event, Failure, Message
from .log import LogError
from .reading import read_log
from .record import Record

__all__ = ["Event", "Failure", "LogError", "Message", "Record", "read_log"]
