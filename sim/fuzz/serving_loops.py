"""The loops of fuzzed workers and routers.

A request's answer is its payload, which has passed through every room. Each of its bytes is one token.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from ...events.log.store import LogError
from ...fsm.serving.worker_protocol import ROLES
from ...runtime import (
    Assignment,
    Attempt,
    BlockAllocator,
    Coordinator,
    Device,
    Node,
    Receipt,
    Request,
    RequestError,
    Router,
    Status,
    Worker,
)
from ..planning.scenario import COORDINATOR
from .schedule import Schedule
from .serving_cases import Disruption, RequestSpec, ServingCase, WorkerSpec

BLOCK_BYTES = 64
_BLOCKS, _CACHED_BLOCKS = 64, 6
_ROUTER_STEP_S = 0.15
_STREAMED_TOKENS = 2
"""How many tokens of an attempt reach the client before its end."""

Streams = dict[tuple[bytes, int], bytes]
"""The first tokens that workers have produced, by the request's payload and the length of the prompt."""


class WorkerLoop:
    """One incarnation of a worker. It serves assignments, and registers again after it has drained or closed."""

    def __init__(
        self, node: Node, spec: WorkerSpec, coordinator: str, requests: Iterable[RequestSpec], streams: Streams
    ) -> None:
        self.node, self.schedule = node, Schedule(node)
        self.cached: list[int] = []
        self._spec, self._streams = spec, streams
        self._coordinator = coordinator
        self._requests = {payload_of(spec): spec for spec in requests}
        self._memory = np.zeros((_BLOCKS, BLOCK_BYTES), np.uint8)
        self._pool = node.register("kv", self._memory)
        self._allocator = BlockAllocator(self._pool)
        self._blocks: dict[Assignment, list[int]] = {}
        self._begun: set[Assignment] = set()
        self._is_broken = bool(spec.fails_for_s)
        self.schedule.add(spec.fails_for_s, self._recover)
        self._join(started=not spec.starts_at_s)
        self.schedule.add(spec.starts_at_s, lambda: self.worker.start())
        for disruption, at_s, for_s in spec.disruptions:
            self.schedule.add(at_s, partial(self._disrupt, disruption, for_s))

    def run(self) -> None:
        self.schedule.serve(self._changes, self._follow)

    def _join(self, started: bool = True) -> None:
        spec = self._spec
        self.worker = Worker(
            self.node, spec.role, coordinator=self._coordinator, started=started, max_requests=spec.max_requests,
            block_tokens=16, instance=spec.follows, endpoint_id=1 if spec.follows else None,
            headless=bool(spec.follows), followers=spec.followers, can_prefill=spec.can_prefill,
        )  # fmt: skip
        self.worker.report_cache(stored=self.cached)

    def _recover(self) -> None:
        self._is_broken = False

    def _changes(self, timeout: float | None) -> list[Assignment]:
        if not self.worker.stopped:
            return self.worker.changes(timeout)
        last = self.worker.changes()
        self._join()
        return last

    def _disrupt(self, disruption: Disruption, for_s: float) -> None:
        worker = self.worker
        begin, end = {
            "pause": (worker.pause, worker.resume),
            "trouble": (partial(worker.report_trouble, "it is unwell"), partial(worker.report_trouble, None)),
            "device": (partial(worker.add_device, Device(0)), partial(worker.remove_device, 0)),
            "drain": (worker.drain, worker.progress),
            "close": (worker.close, worker.progress),
        }[disruption]
        begin()
        self.schedule.add(for_s, end)

    def _follow(self, job: Assignment) -> None:
        if job.active and job not in self._blocks:
            self._admit(job)
        if not job.active:
            self._begun.discard(job)
            self._allocator.free(self._blocks.pop(job, []))
        elif job.outgoing and job.outgoing.poll() is Status.SUCCESS:
            job.finish()
        elif job not in self._begun and _can_begin(job):
            self._begun.add(job)
            self.schedule.add(self._spec.step_s, partial(self._compute, job))

    def _admit(self, job: Assignment) -> None:
        blocks = self._blocks[job] = (not self._is_broken and self._allocator.allocate(2)) or []
        try:
            if not blocks:
                job.fail("it has no blocks")
            if blocks and job.receiver_args:
                job.receiver(self._pool, blocks[:1])
            if blocks and job.sender_args:
                job.sender(self._pool)
        except LogError as error:
            job.fail(error)
        if self._spec.finishes_early and job.incoming and not job.outgoing:
            with suppress(RuntimeError):
                job.finish(self._memory[blocks[0]].tobytes().rstrip())

    def _compute(self, job: Assignment) -> None:
        """End a step of an assignment: pass the answer on to the next worker, or finish with it, or fail as planned."""
        self.worker.progress()
        if not job.active:
            return
        received, computed = self._blocks[job]
        answer = self._memory[received].tobytes().rstrip() if job.incoming else job.payload[job.resumed_tokens :]
        self._remember(job.block_hashes)
        fails_at = (
            self._requests[job.payload].fails_at if job.payload and not job.attempt and job.resumed_tokens < 4 else None
        )
        if fails_at == ROLES.index(self._spec.role):
            job.fail("it gave up")
            return
        job.first_token()
        if job.outgoing:
            self._memory[computed] = list(answer.ljust(BLOCK_BYTES))
            job.outgoing.send([computed])
        else:
            self._streams[job.payload, job.prompt_tokens] = answer[:_STREAMED_TOKENS]
            self.schedule.add(
                self._spec.step_s, partial(job.fail, "too late") if fails_at == 0 else partial(job.finish, answer)
            )

    def _remember(self, hashes: tuple[int, ...]) -> None:
        """Add blocks to the worker's small cache, and report what that stores and evicts."""
        known = list(dict.fromkeys([*hashes, *self.cached]))
        self.cached = known[:_CACHED_BLOCKS]
        self.worker.report_cache(stored=hashes, evicted=known[_CACHED_BLOCKS:])


def _can_begin(job: Assignment) -> bool:
    has_input = job.incoming is None or job.incoming.poll() is Status.SUCCESS
    return has_input and (job.outgoing is None or job.outgoing.poll() is Status.WAITING_FOR_INPUT)


class RouterLoop:
    """One incarnation of a router or of the coordinator. It submits its requests, and checks their answers."""

    def __init__(
        self,
        node: Node,
        serving: ServingCase,
        coordinator: str,
        requests: Iterable[RequestSpec],
        streams: Streams,
        report: Callable[[str, str, str, str], None],
    ) -> None:
        self.node, self.schedule = node, Schedule(node)
        self.under_way: dict[Request, RequestSpec] = {}
        self.receipts: list[Receipt] = []
        self.submitter = (
            Coordinator(
                node,
                policy=serving.policy,
                max_queue=serving.max_queue,
                stall_timeout=serving.stall_s,
                local_prefill_tokens=20,
            )
            if node.name == COORDINATOR
            else Router(node, coordinator=coordinator)
        )
        self._streams, self._report = streams, report
        self._received: dict[Request, bytes] = {}
        """By continuation, the tokens that its client got from the requests before it."""
        self._driven: dict[Request, int] = {}
        """By request, the latest attempt for which this loop has planned its calls."""
        self._answering: dict[Request, int] = {}
        """By request, the attempt that gave the first token."""
        for spec in requests:
            self.schedule.add(spec.at_s, partial(self._submit, spec))

    def run(self) -> None:
        self.schedule.serve(self.submitter.changes, self._follow)

    def _submit(self, spec: RequestSpec) -> None:
        # A coordinator that resumes refuses the ids that it has had, so each incarnation uses new ones.
        id = f"{spec.id}.{self.node.now()}" if self.node.name == COORDINATOR else spec.id
        with suppress(LogError):
            request = self.submitter.submit(
                id, prompt_tokens=spec.prompt_tokens, output_tokens=4, block_hashes=spec.block_hashes,
                images=[(64, 40)] * spec.has_image, payload=payload_of(spec), assign=spec.assign,
                disaggregate="auto", resumable=spec.resumable, priority=spec.priority, max_wait=spec.max_wait_s,
            )  # fmt: skip
            self.under_way[request] = spec
            if spec.leaves_after_s is not None:
                self.schedule.add(spec.leaves_after_s, request.cancel)

    def _follow(self, request: Request) -> None:
        spec, attempt = self.under_way.get(request), request.attempt
        if spec is None:
            return
        if attempt and self._answering.get(request, attempt.number) != attempt.number:
            self._report("false_success", self.node.name, request.id, "it was retried after its output had begun")
        if request.ended_at is not None:
            del self.under_way[request]
            received = self._received.pop(request, b"")
            if attempt and (answer := received + request.wait()) != payload_of(spec):
                self._report("false_success", self.node.name, request.id, f"its answer is {answer!r}")
            elif request.failure and spec.resumable:
                self._resume(request, spec, received)
        elif attempt and not spec.assign and self._driven.get(request) != attempt.number:
            self._driven[request] = attempt.number
            self._drive(request, attempt, spec)

    def _resume(self, request: Request, spec: RequestSpec, received: bytes) -> None:
        """Continue a failed request after the tokens that its client has."""
        before = len(received)
        if not spec.assign:
            received = payload_of(spec)[: before + _STREAMED_TOKENS * (request in self._answering)]
        elif request.first_token_at is not None:
            if (streamed := self._streams.get((payload_of(spec), spec.prompt_tokens + before))) is None:
                self._report("false_success", self.node.name, request.id, "its worker answered another prompt")
                return
            received += streamed
        try:
            continuation = request.resume(len(received))
        except RequestError as error:
            if len(received) > before and error.failure.code != "cancelled":
                self._report("false_success", self.node.name, request.id, f"its answer was cut off by {error.failure}")
        except (LogError, RuntimeError):  # The node's log has failed, or the node is closing.
            pass
        else:
            self.under_way[continuation], self._received[continuation] = spec, received

    def _drive(self, request: Request, attempt: Attempt, spec: RequestSpec) -> None:
        """Plan the calls of a router that dispatches an attempt itself. It makes them even after a failure."""
        first = next(iter(attempt.workers))

        def deliver() -> Receipt:
            self._answering.setdefault(request, attempt.number)
            return attempt.first_token()

        calls: list[Callable[[], Receipt]] = [
            partial(attempt.release, first, kv=False),
            partial(attempt.release, "prefill"),
            deliver,
            partial(attempt.finish, payload_of(spec)[len(self._received.get(request, b"")) :]),
        ]
        if spec.fails_at is not None and not attempt.number and request not in self._received:
            calls[spec.fails_at :] = [partial(attempt.fail, "no answer", role=first)]
        for step, call in enumerate([*calls, calls[0]], 1):
            self.schedule.add(step * _ROUTER_STEP_S, lambda call=call: self.receipts.append(call()))


def payload_of(spec: RequestSpec) -> bytes:
    """Return the payload of a request, which is unique in its case."""
    return f"{spec.router}/{spec.id}".encode()
