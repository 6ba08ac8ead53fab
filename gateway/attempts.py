"""Takes one attempt to its engines: the prompt to a prefill engine if it has one, and the request to the last."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from ..runtime import Attempt, Endpoint
from .dialects import EngineRequest, Handoff
from .engine import PROBE_TIMEOUT_S, Engine
from .engine_client import Call, CallError
from .errors import EngineError, HttpError, error_for
from .fleet import Fleet
from .options import EngineRole
from .reply import Reply
from .telemetry import Telemetry

_WAIT_FOR_PREFILL_S = 1
_ID = re.compile(rb'\{"id": ?"[^"\\]*(?:\\.[^"\\]*)*"')


class AttemptRun:
    """One attempt, from the first call to an engine until the end of its answer. It is that answer's `Source`."""

    def __init__(
        self,
        attempt: Attempt,
        request_for: Callable[[Engine], Awaitable[EngineRequest]],
        reply: Reply,
        fleet: Fleet,
        telemetry: Telemetry,
        *,
        is_streamed: bool,
    ) -> None:
        self.attempt = attempt
        *earlier, self._worker = attempt.workers.values()
        self._prefill = earlier[-1] if earlier else None
        self.engine = fleet.engine_of(self._worker)
        """The engine that answers."""
        self.role: EngineRole = "union" if self._worker.role == "union" else "decode"
        self.has_begun = self.has_finished = False
        self.heard_at = time.monotonic()
        self._request_for, self._is_streamed = request_for, is_streamed
        self._start_of_answer: bytes | None = None
        """What takes the place of `_ID` in the engine's answer."""
        self._reply, self._fleet, self._telemetry = reply, fleet, telemetry
        self._series = telemetry.series(reply.model, self._worker)
        self._produced_at: float | None = None
        self._prefilling: asyncio.Task[None] | None = None
        self._handoff: Handoff | None = None
        self._scope = asyncio.timeout(None)
        self._interruption: Exception | None = None

    async def run(self, pass_on: Callable[[Call, "AttemptRun"], Awaitable[None]]) -> None:
        """Call the engines, and have `pass_on` give the answer to the client.

        Raises:
            HttpError: The client is at fault.
            EngineError: An engine is.
        """
        engine, is_streamed, outcome = self.engine, self._is_streamed, "cancelled"
        engine.open_streams += is_streamed
        engine.open_requests += 1
        try:
            async with self._scope:
                request = await self._prepare()
                if self._prefill is not None:
                    transfer = await self._start_prefill(self._prefill, request)
                    request = request._replace(fields={**request.fields, **transfer})
                if not is_streamed:
                    engine.unbegun[self.began] = time.monotonic()
                await self._call_last_engine(request, pass_on)
        except TimeoutError:
            if not self.has_finished:  # The answer may have ended between an interruption and its effect.
                outcome = "failed"
                raise self._interruption or EngineError(f"{engine.name} timed out", self.role) from None
        except (EngineError, HttpError) as error:
            outcome = "failed" if isinstance(error, EngineError) else "refused"
            raise
        finally:
            self._interruption = self._interruption or EngineError("it has ended", None)
            engine.open_streams -= is_streamed
            engine.open_requests -= 1
            engine.unbegun.pop(self.began, None)
            self._series.count_attempt("done" if self.has_finished else outcome)
            if self._prefilling is not None:
                self._prefilling.cancel()  # That closes its connection, so the engine frees the blocks.

    def interrupt(self, error: Exception) -> None:
        """Make `run` raise this error, unless it has ended."""
        if self._interruption is None and not self.has_finished:
            self._interruption = error
            self._scope.reschedule(0)

    @property
    def has_output(self) -> bool:
        return self._produced_at is not None

    def has_unresponsive_prefill(self) -> bool:
        return self._prefill is not None and not self.has_begun and self._fleet.engine_of(self._prefill).is_unresponsive

    # What an answer calls

    def heard(self) -> None:
        self.heard_at = self.engine.heard_at = time.monotonic()

    def began(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self.attempt.first_token()

    def produced(self) -> None:
        if self._produced_at is not None:
            self._series.gap(self.heard_at - self._produced_at)
        else:
            self.began()
            if self._reply.first_token_at is None:
                self._reply.first_token_at = self.heard_at
                self._series.first_token(self.heard_at - self._reply.began_at)
        self._produced_at = self.heard_at

    def finish(self, output_tokens: int | None) -> None:
        self.has_finished = True
        self.attempt.finish(output_tokens=output_tokens and max(0, output_tokens))
        self._series.count_tokens(self._reply.prompt_tokens, max(0, output_tokens or 0))
        if not self._is_streamed:
            self._reply.output_tokens = output_tokens or 0

    def error_for(self, status: int, body: bytes, retry_after: str | None = None) -> Exception:
        # Before its first token, a decode engine also fails if the KV does not arrive.
        role = None if self._prefill and not self.has_output and status == 500 else self.role
        return error_for(status, body, self.engine.name, role, retry_after)

    async def cached_tokens(self) -> int | None:
        if self._handoff is None or self._handoff.cached_tokens is None:
            return None
        if self._prefilling is not None and not self._prefilling.done():
            await asyncio.wait([self._prefilling], timeout=_WAIT_FOR_PREFILL_S)
        return self._handoff.cached_tokens

    def with_own_id(self, answer: bytes) -> bytes:
        if self._start_of_answer is not None and (start := _ID.match(answer)):
            return self._start_of_answer + answer[start.end() :]
        return answer

    # The engines

    async def _prepare(self) -> EngineRequest:
        """Return the request for the last engine."""
        try:
            request = await self._request_for(await self._known_engine(self._worker, self.role))
        except CallError as error:
            raise self._broken(self._worker, self.role, error) from None
        except EngineError as error:
            error.role = self.role  # The error is this engine's, since prefill has not begun.
            raise
        if request.answer_id is not None:
            self._start_of_answer = b'{"id":' + msgspec.json.encode(request.answer_id)
        return request

    async def _known_engine(self, worker: Endpoint, role: EngineRole) -> Engine:
        """Return a worker's engine. One that has only just registered may not have answered a probe yet."""
        engine = self._fleet.engine_of(worker)
        if not engine.is_known.is_set():
            engine.probe_soon()
            try:
                await asyncio.wait_for(engine.is_known.wait(), PROBE_TIMEOUT_S)
            except TimeoutError:
                raise EngineError(f"{engine.name} cannot be used: {engine.trouble}", role) from None
        return engine

    async def _call_last_engine(
        self, request: EngineRequest, pass_on: Callable[[Call, "AttemptRun"], Awaitable[None]]
    ) -> None:
        try:
            async with self._call(self._worker, request) as call:
                if call.status != 200:
                    raise self.error_for(call.status, await call.read(), call.retry_after)
                await pass_on(call, self)
        except CallError as error:
            raise self._broken(self._worker, self.role, error) from None

    async def _start_prefill(self, worker: Endpoint, request: EngineRequest) -> Mapping[str, Any]:
        """Start the prefill, and return the fields that decode needs. Wait for its end if only that tells them."""
        engine = await self._known_engine(worker, "prefill")
        handoff = self._handoff = engine.dialect.handoff(self.attempt, worker, request)
        if handoff.decode_fields is None:
            await self._run_prefill(worker, request, handoff)
        else:
            self._prefilling = asyncio.create_task(self._prefill_beside_decode(worker, request, handoff))
        return handoff.decode_fields or {}

    async def _prefill_beside_decode(self, worker: Endpoint, request: EngineRequest, handoff: Handoff) -> None:
        try:
            await self._run_prefill(worker, request, handoff)
        except (EngineError, HttpError) as error:
            if not self.has_output:
                self.interrupt(error)

    async def _run_prefill(self, worker: Endpoint, request: EngineRequest, handoff: Handoff) -> None:
        series, outcome = self._telemetry.series(self._reply.model, worker), "cancelled"
        try:
            async with self._call(worker, request._replace(fields=handoff.prefill_fields)) as call:
                outcome, body = "failed", await call.read()
                if call.status != 200:
                    role = None if call.status == 500 and handoff.fails_with_decode else "prefill"
                    raise error_for(call.status, body, worker.name, role, call.retry_after)
            handoff.read(body)
            outcome = "done"
        except (CallError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            outcome = "failed"
            raise self._broken(worker, "prefill", error) from None
        finally:
            series.count_attempt(outcome)
        series.count_tokens(self._reply.prompt_tokens, 0)
        self.attempt.release("prefill")

    def _call(self, worker: Endpoint, request: EngineRequest) -> Call:
        headers = request.headers
        if worker.replica is not None:
            headers = {**headers, "X-data-parallel-rank": str(worker.replica)}
        return self._fleet.engine_of(worker).call(request.path, msgspec.json.encode(request.fields), headers)

    def _broken(self, worker: Endpoint, role: EngineRole, error: Exception) -> EngineError:
        """Have an engine that has broken off probed, and return the attempt's error. The request may be the cause."""
        why = str(error) if isinstance(error, CallError) else "its answer cannot be read"
        self._fleet.engine_of(worker).probe_soon()
        return EngineError(f"{worker.name} broke off: {why}", role)
