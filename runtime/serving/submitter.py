"""Taking requests, which is the same with an embedded coordinator and with a remote one."""

# pyright: reportPrivateUsage=false

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from ...events.event import Failure
from ...fsm.machine import Machine
from ...fsm.serving.reservation import image_tokens
from ...fsm.serving.router_protocol import Call, Complete, Delivered
from ...fsm.serving.worker_protocol import Task
from ...fsm.table import Entity, Fail
from ..core.host import Host
from ..handles.changes import Changes
from ..handles.validation import MAX_BLOCK_HASHES, check_bytes, check_hashes, check_id, check_int, check_length
from .request import Receipt, Request

MAX_REQUEST_ID_CHARACTERS = 512
"""It becomes part of its rooms' ids."""

MAX_IMAGES = 100_000

_NO_IMAGES = ()


class Intake(ABC):
    def __init__(self, host: Host, machine: Machine[Any]) -> None:
        self._host = host
        self._machine = machine
        self._changes: Changes[Request] = Changes(host)
        self._requests: dict[str, Request] = {}
        """Those that have not ended, by key."""

    def submit(
        self,
        id: int | str,
        *,
        prompt_tokens: int,
        output_tokens: int,
        block_hashes: Iterable[int] = (),
        images: Iterable[tuple[int, int]] = _NO_IMAGES,
        payload: bytes = b"",
        assign: bool = True,
    ) -> Request:
        """Never waits. `images` are heights and widths. With `assign=False`, you take it to its workers yourself."""
        task = Task(
            check_id(id, "a request's id", MAX_REQUEST_ID_CHARACTERS),
            check_int(prompt_tokens, "prompt_tokens"),
            check_int(output_tokens, "output_tokens"),
            check_hashes(block_hashes, "block_hashes", MAX_BLOCK_HASHES),
            check_bytes(payload, "payload"),
            0 if images is _NO_IMAGES else _tokens_of(images),
            bool(assign),
        )
        with self._host.lock:
            self._host.check_usable()
            return self._open(task)

    def changes(self, timeout: float | None = 0) -> list[Request]:
        """The requests that got their first token, ended, or with `assign=False` got a new attempt."""
        return self._changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Request]:
        return await self._changes.take_async(timeout)

    @abstractmethod
    def _open(self, task: Task) -> Request: ...

    @abstractmethod
    def _call(self, request: Request, attempt: str, call: Call) -> Receipt: ...

    @abstractmethod
    def _deliver(self, request: Request, attempt: str, call: Delivered | Complete) -> Receipt:
        """As `_call`, and sees to it that no other attempt answers the client."""

    def _silence(self) -> str:
        """For a message, if requests wait because the coordinator cannot be heard."""
        return ""

    def _fail(self, request: Request, failure: Failure) -> None:
        with self._host.lock:
            if request.ended_at is None and self._host.is_running():
                self._host.submit(self._machine, request._key, Fail(failure))

    def _fail_all(self, why: str) -> None:
        for request in list(self._requests.values()):
            self._fail(request, Failure("cancelled", why))

    def _request_changed(self, before: Entity[Any], after: Entity[Any]) -> None:
        if request := self._requests.get(after.key):
            request._follow(before, after)
            if request.ended_at is not None:
                del self._requests[after.key]


def _tokens_of(images: Iterable[Any]) -> int:
    images = check_length(images, MAX_IMAGES, "images") if hasattr(images, "__iter__") else images
    try:
        sizes = [(height, width) for height, width in images]
    except (TypeError, ValueError):
        raise TypeError("images is a list of (height, width) pairs, in pixels") from None
    tokens = (image_tokens(check_int(h, "a height", 1), check_int(w, "a width", 1)) for h, w in sizes)
    return check_int(sum(tokens), "the images' cost in tokens")
