"""What a submitted request's handles share with the coordinator or the router that it was submitted to."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...events import Failure
from ...fsm.serving.router_protocol import Call, Complete, Delivered
from ...fsm.serving.worker_protocol import Task
from ...fsm.table import Entity
from ..core import Host
from ..handles import Changes
from .receipt import Receipt


class Backend(NamedTuple):
    """What a request needs from the coordinator or the router that it was submitted to."""

    host: Host
    changes: Changes[Any]
    open: Callable[[Task], Any]
    """Submits a task, and returns its `Request`."""
    call: Callable[["RequestImpl", str, Call], Receipt]
    deliver: Callable[["RequestImpl", str, Delivered | Complete], Receipt]
    fail: Callable[["RequestImpl", Failure], None]
    is_coordinator_silent: Callable[[], bool]


class RequestImpl:
    """The state of a `Request`, which its attempts and its submitter share."""

    entity: Entity[Any]
    """The entity of `REQUEST` on a coordinator, or of `ROUTER_REQUEST` on a remote router."""
    has_ended = False
    is_delivering = False
    """Whether the router has said that output has reached the client."""
    is_finishing = False
    """Whether the router has called `finish` on an attempt."""
    is_orphaned = False
    """Whether the entity's latest change was the end of its router's registration."""
    last_worker = ""
    """The name of the last worker of the latest attempt."""

    def __init__(self, backend: Backend, task: Task, key: str) -> None:
        self.backend = backend
        self.id = task.id
        self.key = key
        self.to_resume = task if task.resumable else None
        """The request's task, for as long as `resume` may be called."""
