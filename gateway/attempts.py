"""Takes one attempt to its engines: the prompt to a prefill engine if it has one, and the request to the last."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from ..runtime import Attempt, Endpoint
from .engine_client import Call, CallError
from .errors import EngineError, HttpError, error_for
from .fleet import Fleet
from .options import EngineRole
from .reply import Reply
from .telemetry import Telemetry

_ONLY_FOR_DECODE = ("max_completion_tokens", "min_tokens", "n", "best_of", "stream", "stream_options")
_NOT_FOR_PREFILL = (*_ONLY_FOR_DECODE, "return_token_ids")
_WAIT_FOR_PREFILL_S = 1


class EngineRequest(NamedTuple):
    """What is sent to the engines, before the parameters of the transfer are added."""

    path: str
    fields: Mapping[str, Any]
    headers: Mapping[str, str]
    is_streamed: bool


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Prefilled(msgspec.Struct):
    """A prefill engine's answer."""

    kv_transfer_params: dict[str, Any] | None = None
    usage: _Usage | None = None


class AttemptRun:
    """One attempt, from the first call to an engine until the end of its answer. It is that answer's `Source`."""

    def __init__(
        self, attempt: Attempt, request: EngineRequest, reply: Reply, fleet: Fleet, telemetry: Telemetry
    ) -> None:
        self.attempt = attempt
        *earlier, self._worker = attempt.workers.values()
        self._prefill = earlier[-1] if earlier else None
        self.engine = fleet.engine_of(self._worker)
        """The engine that answers."""
        self.role: EngineRole = "union" if self._worker.role == "union" else "decode"
        self.has_begun = self.has_finished = False
        self.heard_at = time.monotonic()
        self._request, self._reply, self._fleet, self._telemetry = request, reply, fleet, telemetry
        self._series = telemetry.series(reply.model, self._worker)
        self._produced_at: float | None = None
        self._prefilling: asyncio.Task[None] | None = None
        self._prefill_cached = 0
        self._scope = asyncio.timeout(None)
        self._interruption: Exception | None = None

    async def run(self, pass_on: Callable[[Call, "AttemptRun"], Awaitable[None]]) -> None:
        """Call the engines, and have `pass_on` give the answer to the client.

        Raises:
            HttpError: The client is at fault.
            EngineError: An engine is.
        """
        engine, is_streamed, outcome = self.engine, self._request.is_streamed, "cancelled"
        engine.open_streams += is_streamed
        engine.open_requests += 1
        try:
            async with self._scope:
                fields = self._request.fields
                if self._prefill is not None and (transfer := await self._start_prefill(self._prefill)):
                    fields = {**fields, "kv_transfer_params": transfer}
                if not is_streamed:
                    engine.unbegun[self.began] = time.monotonic()
                await self._call_last_engine(fields, pass_on)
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
        if not self._request.is_streamed:
            self._reply.output_tokens = output_tokens or 0

    def error_for(self, status: int, body: bytes, retry_after: str | None = None) -> Exception:
        # Before its first token, a decode engine also fails if the KV does not arrive.
        role = None if self._prefill and not self.has_output and status == 500 else self.role
        return error_for(status, body, self.engine.name, role, retry_after)

    async def cached_tokens(self) -> int | None:
        if self._prefilling is not None and not self._prefilling.done():
            await asyncio.wait([self._prefilling], timeout=_WAIT_FOR_PREFILL_S)
        return None if self._prefill is None else self._prefill_cached

    # The engines

    async def _call_last_engine(
        self, fields: Mapping[str, Any], pass_on: Callable[[Call, "AttemptRun"], Awaitable[None]]
    ) -> None:
        try:
            async with self._call(self._worker, fields) as call:
                if call.status != 200:
                    raise self.error_for(call.status, await call.read(), call.retry_after)
                await pass_on(call, self)
        except CallError as error:
            raise self._broken(self._worker, self.role, error) from None

    async def _start_prefill(self, worker: Endpoint) -> dict[str, Any] | None:
        """Start the prefill, and return decode's `kv_transfer_params`. Wait if its address is unknown."""
        if (source := self._fleet.room_sources.get(worker)) is None:
            return await self._run_prefill(worker)
        self._prefilling = asyncio.create_task(self._prefill_beside_decode(worker, source))
        return {"do_remote_prefill": True, "room": (self.attempt.sender_args("prefill") or {}) | source}

    async def _prefill_beside_decode(self, worker: Endpoint, source: dict[str, Any]) -> None:
        try:
            await self._run_prefill(worker)
            if self._fleet.room_sources.get(worker, source) != source:
                raise EngineError(f"{worker.name} has restarted", "prefill")
        except (EngineError, HttpError) as error:
            if not self.has_output:
                self.interrupt(error)

    async def _run_prefill(self, worker: Endpoint) -> dict[str, Any] | None:
        fields = {name: value for name, value in self._request.fields.items() if name not in _NOT_FOR_PREFILL}
        transfer = {"do_remote_decode": True, "room": self.attempt.sender_args("prefill")}
        series, outcome = self._telemetry.series(self._reply.model, worker), "cancelled"
        try:
            async with self._call(worker, fields | {"max_tokens": 1, "kv_transfer_params": transfer}) as call:
                outcome, body = "failed", await call.read()
                if call.status != 200:
                    raise error_for(call.status, body, worker.name, "prefill", call.retry_after)
            answer, outcome = msgspec.json.decode(body, type=_Prefilled), "done"
        except (CallError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            outcome = "failed"
            raise self._broken(worker, "prefill", error) from None
        finally:
            series.count_attempt(outcome)
        series.count_tokens(self._reply.prompt_tokens, 0)
        self.attempt.release("prefill")
        details = answer.usage and answer.usage.prompt_tokens_details
        self._prefill_cached = (details and details.cached_tokens) or 0
        match answer.kv_transfer_params:
            case {"room": {"source": str(source)}}:
                self._fleet.room_sources[worker] = {"source": source}
            case _:
                pass
        return answer.kv_transfer_params

    def _call(self, worker: Endpoint, fields: Mapping[str, Any]) -> Call:
        headers = self._request.headers
        if worker.replica is not None:
            headers = {**headers, "X-data-parallel-rank": str(worker.replica)}
        return self._fleet.engine_of(worker).call(self._request.path, msgspec.json.encode(fields), headers)

    def _broken(self, worker: Endpoint, role: EngineRole, error: Exception) -> EngineError:
        """Have an engine that has broken off probed, and return the attempt's error. The request may be the cause."""
        why = str(error) if isinstance(error, CallError) else "its answer cannot be read"
        self._fleet.engine_of(worker).probe_soon()
        return EngineError(f"{worker.name} broke off: {why}", role)
