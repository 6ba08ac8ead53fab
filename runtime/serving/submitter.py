"""Submitting requests, which works the same on a coordinator and on a remote router."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal

from msgspec.structs import replace

from ...events.event import Failure
from ...fsm import FAILED, Entity, Fail, Machine
from ...fsm.serving.request import DONE, STREAMING
from ...fsm.serving.reservation import image_tokens
from ...fsm.serving.router_protocol import Call, Complete, Delivered
from ...fsm.serving.worker_protocol import Disaggregate, Task
from ..core import Host
from ..handles import (
    MAX_BLOCK_HASHES,
    Changes,
    check_aliases,
    check_bytes,
    check_hashes,
    check_id,
    check_ids,
    check_int,
    check_length,
    check_seconds,
    impl_of,
)
from .receipt import Receipt
from .request import Request
from .request_impl import Backend, RequestImpl

MAX_REQUEST_ID_CHARACTERS = 512
"""A request's id becomes part of its rooms' ids, which may have twice as many."""
MAX_IMAGES = 100_000
MAX_WORKER_NAMES = 10_000
MAX_PRIORITY = 1000

_NO_IMAGES, _NO_NAMES, _NO_TASK = (), (), Task()
_FINAL = (DONE, FAILED)


class RequestSubmitter(ABC):
    """The calls that `Coordinator` and `Router` share."""

    def __init__(self, host: Host, machine: Machine[Any]) -> None:
        self._host = host
        self._machine = machine
        self._changes: Changes[Request] = Changes(host)
        self._requests: dict[str, Request] = {}
        """By key, the requests that have not ended."""
        self._backend = Backend(
            host, self._changes, self._open, self._call, self._deliver, self._fail, self._is_coordinator_silent
        )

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
        model: str | None = None,
        workers: Iterable[str] | None = None,
        disaggregate: bool | Literal["auto"] = True,
        priority: int = 0,
        max_wait: float | None = None,
        resumable: bool = False,
        aliases: Iterable[str] = _NO_NAMES,
    ) -> Request:
        """Submit a request. This does not wait for it to be routed.

        Args:
            id: Names the request, in up to 512 characters. It is compared as text.
            prompt_tokens: The length of the prompt.
            output_tokens: The most tokens that the answer may have.
            block_hashes: Up to 500,000 hashes of the prompt's blocks, of 64 bits each. Routing by cache uses them, and
                they reach the workers.
            images: The height and the width of each image, in pixels, for up to 100,000 images.
            payload: Up to 8 MiB for the workers, such as the prompt. Logs usually hold only its length.
            assign: Pass False to take each attempt to its workers yourself. They then get no assignment.
            model: Only workers that list this name in their `models`, or list none, get the request.
            workers: The names of the only workers that may get it, such as those that have its adapter. Up to 10,000.
                By default any worker may get it.
            disaggregate: With `"auto"`, a decode worker that has `can_prefill` serves all of it if its prompt is short,
                or if no prefill worker can. With False, such a worker or a union worker always does.
            priority: Its place in the coordinator's queue, from -1,000 to 1,000. A lower number is served first.
            max_wait: The seconds that it may wait in that queue. It fails early, with `queue_full`, if it would wait
                longer. It also stays there while the workers have a backlog of such requests without a first token.
                A retry or a continuation waits for busy workers for longer, but only this long while none is serving.
            resumable: Whether `Request.resume` may continue its answer.
            aliases: Up to 64 more ids by which `story` finds it.

        Returns:
            The handle on the request.

        Raises:
            ValueError: A request with this id is under way. A coordinator also refuses the id of a request that ended
                within the last ten minutes or 20,000 requests.
            LogError: The node's log cannot be written.
            RuntimeError: The node is closed or deposed, or the router is closed.
        """
        task = Task(
            check_id(id, "a request's id", MAX_REQUEST_ID_CHARACTERS),
            check_int(prompt_tokens, "prompt_tokens"),
            check_int(output_tokens, "output_tokens"),
            check_hashes(block_hashes, "block_hashes", MAX_BLOCK_HASHES),
            check_bytes(payload, "payload"),
            0 if images is _NO_IMAGES else _tokens_of(images),
            bool(assign),
            0,
            "" if model is None else check_id(model, "model"),
            () if workers is None else _checked_workers(workers),
            _checked_disaggregate(disaggregate),
            _checked_priority(priority),
            None if max_wait is None else check_seconds(max_wait, "max_wait"),
            () if aliases is _NO_NAMES else check_aliases(aliases),
            bool(resumable),
        )
        with self._host.lock:
            self._host.check_usable()
            return self._open(task)

    def changes(self, timeout: float | None = 0) -> list[Request]:
        """Return the requests that have got their first token or have ended since the last call.

        A request with `assign=False` is also listed when it gets a new attempt.

        Args:
            timeout: The seconds to wait if there is none yet, or None for no limit.

        Raises:
            RuntimeError: The node has closed, and no change is left to report.
        """
        return self._changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Request]:
        """The awaitable twin of `changes`."""
        return await self._changes.take_async(timeout)

    @abstractmethod
    def _open(self, task: Task) -> Request: ...

    @abstractmethod
    def _call(self, request: RequestImpl, attempt: str, call: Call) -> Receipt:
        """Pass a report about an attempt to the coordinator."""

    @abstractmethod
    def _deliver(self, request: RequestImpl, attempt: str, call: Delivered | Complete) -> Receipt:
        """As `_call`, and also make sure that no other attempt answers the client."""

    def _unique_key(self, task: Task) -> str:
        return f"{task.id}/{self._host.engine.node}.{next(self._host.serials)}"

    def _is_coordinator_silent(self) -> bool:
        return False

    def _fail(self, request: RequestImpl, failure: Failure) -> None:
        with self._host.lock:
            if not request.has_ended:
                self._host.submit_if_running(self._machine, request.key, Fail(failure))

    def _fail_all(self, why: str) -> None:
        for request in list(self._requests.values()):
            self._fail(impl_of(request), Failure("cancelled", why))

    def _request_changed(self, before: Entity[Any], after: Entity[Any]) -> None:
        """Keep a request's handle in step with its entity, and list it in `changes` if its owner should know."""
        if (request := self._requests.get(after.key)) is None:
            return
        impl, state = impl_of(request), after.state
        impl.entity = after
        if after.data.endpoints:
            impl.last_worker = after.data.endpoints[-1].name
        if state == STREAMING:
            if before.state == STREAMING:
                return
            request.first_token_at = after.since
        elif state in _FINAL:
            if after.failure is None and request.first_token_at is None:
                request.first_token_at = after.since
            if after.data.task.payload or after.data.task.block_hashes:  # The owner may keep the handle for long.
                impl.entity = replace(after, data=replace(after.data, task=_NO_TASK))
            request.ended_at, impl.has_ended = after.since, True
            del self._requests[after.key]
        elif after.data.attempt is None or after.data.attempt == before.data.attempt:
            return
        elif after.data.task.assign:  # Only `next_attempt` cares about a new attempt that the workers are told of.
            self._host.waits.wake(request)
            return
        # Waking in mid-step is safe, because a waiter needs the lock before it looks at the request.
        self._changes.add(request, len(after.data.result))
        self._host.waits.wake(request)


def _checked_disaggregate(value: object) -> Disaggregate:
    if value not in (True, False, "auto"):
        raise ValueError(f'disaggregate is True, False or "auto", not {value!r}')
    return "auto" if value == "auto" else bool(value)


def _checked_workers(workers: Iterable[str]) -> tuple[str, ...]:
    if not (names := check_ids(workers, "workers", MAX_WORKER_NAMES)):
        raise ValueError("workers is empty, so no worker could take the request; pass None to allow any")
    return names


def _checked_priority(priority: int) -> int:
    if (priority := check_int(priority, "priority", -MAX_PRIORITY)) > MAX_PRIORITY:
        raise ValueError(f"priority must be from {-MAX_PRIORITY:,} to {MAX_PRIORITY:,}, not {priority}")
    return priority


def _tokens_of(images: Iterable[Any]) -> int:
    images = check_length(images, MAX_IMAGES, "images") if hasattr(images, "__iter__") else images
    try:
        sizes = [(height, width) for height, width in images]
    except (TypeError, ValueError):
        raise TypeError("images is a list of (height, width) pairs, in pixels") from None
    tokens = (image_tokens(check_int(h, "a height", 1), check_int(w, "a width", 1)) for h, w in sizes)
    return check_int(sum(tokens), "the images' cost in tokens")
