"""Decides whether an answer that was cut off goes on, and what the request that continues it asks for.

A *continuation* is a new request, whose prompt is the first one's prompt and all output that the client has. The
request that was cut off stays failed, and its attempt can deliver nothing more.
"""

from ...events.event import Failure
from .. import replace
from .worker_protocol import Task

MAX_RESUMPTIONS = 5
"""How often in a row a request may be resumed without a new token. The request itself may be what kills its workers."""
RESUMED = Failure("resumed", "another request continues it")

_FINAL_CODES = ("cancelled", "refused", "deadline")


def may_be_resumed(task: Task, failure: Failure) -> bool:
    """Return whether a request that has failed in this way may yet be continued by its router."""
    return task.resumable and failure.code not in (*_FINAL_CODES, "queue_full")


def can_resume(task: Task, delivered_tokens: int, failure: Failure | None, *, was_cut_off: bool) -> bool:
    """Return whether a request may be continued.

    Args:
        failure: The request's failure, or None if only its router knows that the answer has stopped.
        was_cut_off: Whether it failed after its first token, or with its coordinator. Any other failure has already had
            its retries.
    """
    if delivered_tokens == task.resumed_tokens and task.resumptions >= MAX_RESUMPTIONS:
        return False
    return failure is None or (was_cut_off and failure.code not in _FINAL_CODES)


def continuation(task: Task, delivered_tokens: int, payload: bytes, last_worker: str) -> Task:
    """Return the task that continues this one, once its client has that many tokens of the whole answer."""
    new_tokens = delivered_tokens - task.resumed_tokens
    return replace(
        task,
        prompt_tokens=task.prompt_tokens + new_tokens,
        output_tokens=max(0, task.output_tokens - new_tokens),
        payload=payload,
        payload_bytes=0,
        resumed_tokens=delivered_tokens,
        resumptions=1 if new_tokens else task.resumptions + 1,
        avoid=last_worker,
    )
