"""Waits for a node's log. The caller does not hold the lock."""

from ...events.log.store import LogError
from .host import Host
from .waits import Waiting, awaitable, blocking

_WAIT_FOR_LOG_S = 5.0


@blocking
def wait_for_log(host: Host) -> Waiting[None]:
    """Wait a while for the log to catch up, so that a burst is slowed and not refused."""
    yield host.until(host.log_writer, host.log_writer.is_keeping_up, _WAIT_FOR_LOG_S)


wait_for_log_async = awaitable(wait_for_log)


def until_stored(host: Host, seq: int, timeout: float | None = None) -> Waiting[None]:
    """Wait until the records up to `seq` are stored. Raises `LogError` if they are not."""
    writer = host.log_writer
    yield host.until(writer, lambda: writer.stored_seq >= seq or writer.error is not None, timeout)
    if writer.stored_seq < seq:
        why = host.deposed or writer.error or "the log did not answer"
        raise LogError(f"{why}; record {seq} is not {'known to be stored' if host.deposed else 'stored yet'}")


wait_stored = blocking(until_stored)
wait_stored_async = awaitable(wait_stored)
