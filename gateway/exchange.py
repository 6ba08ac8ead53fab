"""Serves one client's request: submits it to the coordinator, and tries and resumes it until it is answered."""

from typing import Literal, NamedTuple

from ..events import LogError
from ..runtime import Coordinator, Request, RequestError, Router
from .answers import pass_named_events, pass_whole
from .attempts import AttemptRun
from .bodies import Body
from .completions import CompletionStream
from .dialects import CHAT, EngineRequest
from .engine import PROBE_TIMEOUT_S, Engine
from .engine_client import Call, CallError
from .errors import EngineError, HttpError, cannot_resume
from .fleet import Fleet
from .options import Options
from .reply import Reply, is_plain_text
from .sizing import Sizer
from .telemetry import Telemetry
from .tokenizer import Tokenizer

MAX_PRIORITY = 1000
_COMPLETIONS = {"/v1/completions": "cmpl-", "/v1/chat/completions": "chatcmpl-"}
"""The routes that are resumed, each with what vLLM puts before a request's id in its answer."""
_ANSWER_ID_PREFIXES = {**_COMPLETIONS, "/v1/messages": "chatcmpl-", "/v1/embeddings": "embd-"}
_PASSED_HEADERS = ("traceparent", "tracestate", "baggage", "anthropic-version", "anthropic-beta")
_GRACE_S = 1
"""How long a stream may be silent once its engine seems lost. As long as it flows, it is passed on."""
_RESUME_AFTER_SHARE = 0.25
"""The share of the stall timeout for which a stream that can be resumed may be silent."""


class Services(NamedTuple):
    """What all exchanges share."""

    submitter: Coordinator | Router
    fleet: Fleet
    sizer: Sizer
    telemetry: Telemetry
    options: Options


class Exchange:
    """One request to a route that an engine computes, from its body to the end of its answer."""

    def __init__(self, services: Services, reply: Reply, body: Body) -> None:
        self._services, self._reply, self._body = services, reply, body
        self._path, self._target = reply.http.path, services.fleet.target(body.get("model", str) or None)
        reply.model = self._target.name
        self._is_streamed, self._stream = bool(body.get("stream", bool)), None
        if self._is_streamed and self._path in _COMPLETIONS:
            self._stream = CompletionStream(body, reply, is_chat=self._path == CHAT)
        self._request: Request | None = None
        self._run: AttemptRun | None = None
        self._busy_engines: list[Engine] = []
        self._is_resumable: bool | None = None

    async def serve(self) -> None:
        """Answer the client. Raise `HttpError` if that fails, which may be in the middle of a stream."""
        try:
            self._request = await self._submit()
            while not await self._try(self._request):
                self._request = await self._resume(self._request)
        except LogError as error:
            raise HttpError(503, f"the gateway's log cannot be written: {error}") from None
        finally:
            if self._request is not None:
                self._request.cancel("its client has left")

    def check(self, now: float) -> None:
        """Interrupt the attempt under way if its engine is lost or hangs. This is called several times a second."""
        if (run := self._run) is None or (request := self._request) is None or self._reply.is_writing:
            return
        silent_s, stall_s = now - run.heard_at, self._services.options.stall_timeout
        if run.has_unresponsive_prefill():
            run.interrupt(EngineError("its prefill engine has stopped answering", "prefill"))
        elif silent_s < _GRACE_S:
            return
        elif not (run.attempt.active or request.orphaned):
            run.interrupt(EngineError(str(request.failure or "the coordinator has failed its attempt"), None))
        elif run.engine.is_unresponsive and self._is_worth_leaving(silent_s, PROBE_TIMEOUT_S):
            run.interrupt(EngineError(f"{run.engine.name} has stopped answering", run.role))
        elif run.has_output and silent_s >= _RESUME_AFTER_SHARE * stall_s and self._is_worth_leaving(silent_s, stall_s):
            run.interrupt(EngineError(f"{run.engine.name} has sent nothing for {silent_s:.0f} s", run.role))

    def _is_worth_leaving(self, silent_s: float, longest_s: float) -> bool:
        """Return whether to give up a silent attempt. One that can go on elsewhere loses little by a false alarm."""
        if self._reply.response is None:
            return self._services.fleet.can_serve(self._target.model)
        if self._is_resumable is None:  # Finding that out reads the whole prompt, so it is done once.
            self._is_resumable = self._stream is not None and not self._stream.transcript.obstacle()
        return self._is_resumable or silent_s >= longest_s

    def end(self, error: HttpError) -> None:
        """End the request with this error."""
        if self._run is not None:
            self._run.interrupt(error)
        elif self._request is not None:
            self._request.cancel(error)

    async def _submit(self) -> Request:
        services, reply, body, path, target = self._services, self._reply, self._body, self._path, self._target
        disaggregate = self._disaggregate()
        generates = path in (*_COMPLETIONS, "/v1/messages", "/v1/responses")
        size = await services.sizer.size_of(path, body, target, generates=generates)
        reply.prompt_tokens, aliases = size.prompt_tokens, [reply.id, _ANSWER_ID_PREFIXES.get(path, "") + reply.id]
        workers = target.workers
        if path == "/v1/responses":
            aliases += [self._response_id(engine) for engine in target.engines[:60]]
            if previous := body.get("previous_response_id", str):
                workers = services.fleet.workers_of(engine_of_response(services.fleet, previous))
        return services.submitter.submit(
            reply.own_id,
            prompt_tokens=size.prompt_tokens,
            output_tokens=size.output_tokens,
            block_hashes=size.block_hashes,
            assign=False,
            model=target.model,
            workers=workers,
            disaggregate=disaggregate,
            priority=max(-MAX_PRIORITY, min(body.get("priority", int) or 0, MAX_PRIORITY)),
            max_wait=services.options.max_wait,
            resumable=True,
            aliases=[alias for alias in aliases if alias != reply.own_id],
        )

    def _disaggregate(self) -> Literal["auto", False]:
        """Return whether prefill and decode may share the request. Raise `HttpError` if they must, and cannot."""
        obstacles = (engine.dialect.obstacle_to_handoff(self._path, self._body) for engine in self._target.engines)
        if (obstacle := next(filter(None, obstacles), None)) is None:
            return "auto"
        if self._services.fleet.needs_prefill(self._target):
            raise HttpError(400, f"a request with {obstacle} needs a union engine, and this model has none")
        return False

    async def _request_for(self, engine: Engine) -> EngineRequest:
        """Return what to ask of an attempt's last engine."""
        await engine.dialect.check(self._body)
        request = EngineRequest(self._path, self._body.fields, headers_for_engines(self._reply))
        if self._stream is not None:
            request = await self._stream.request_for(engine.dialect, request)
        if self._path == "/v1/responses":
            request = request._replace(fields={**request.fields, "request_id": self._response_id(engine)})
        return engine.dialect.adapted(request, self._body, self._reply.id, self._target.name)

    async def _try(self, request: Request) -> bool:
        """Run the request's attempts. Return True if the client has its answer, and False if it must be resumed."""
        reply, services, failed = self._reply, self._services, -1
        while True:
            try:
                attempt = request.attempt
                while attempt is None or attempt.number <= failed:
                    attempt = await request.next_attempt_async()
            except RequestError:
                return False
            reply.attempts, reply.workers = reply.attempts + 1, [worker.name for worker in attempt.workers.values()]
            run = self._run = AttemptRun(
                attempt, self._request_for, reply, services.fleet, services.telemetry, is_streamed=self._is_streamed
            )
            try:
                await run.run(self._pass_on)
            except HttpError as error:
                attempt.fail(error, retry=False)
                raise
            except EngineError as error:
                if self._stream and self._stream.lacks_only_its_end():
                    await self._stream.end(run)
                    return True
                if error.refusal and self._are_all_busy(run.engine):
                    attempt.fail(error, retry=False)
                    raise error.refusal from None
                if error.refusal and error.role == run.role:
                    return False  # A busy engine is not at fault. Resuming only avoids it.
                attempt.fail(error, role=error.role)
                if run.has_begun:
                    return False
                failed = attempt.number
            else:
                if reply.output_tokens:
                    services.sizer.note_answer(reply.model, reply.output_tokens / max(1, self._body.get("n", int) or 1))
                return True
            finally:
                self._run = None

    async def _pass_on(self, call: Call, run: AttemptRun) -> None:
        if not call.is_stream and self._reply.response is not None:
            raise CallError("it did not stream its answer")
        if not call.is_stream:
            await pass_whole(call, run, self._reply)
        elif self._stream is not None:
            await self._stream.relay(call, run)
        else:
            await pass_named_events(call, run, self._reply)

    def _are_all_busy(self, engine: Engine) -> bool:
        """Note that an attempt was answered with 429, and return whether no other engine is worth trying."""
        is_again = engine in self._busy_engines
        self._busy_engines.append(engine)
        return is_again or len(self._busy_engines) >= min(3, len(self._target.engines))

    async def _resume(self, request: Request) -> Request:
        """Return the request that continues this one. Raise `HttpError` if the answer cannot go on exactly."""
        reply, stream, delivered = self._reply, self._stream, 0
        cause = request.failure.message if request.failure else "its engine has failed"
        if reply.response is not None:
            obstacle = stream.transcript.obstacle() if stream else "its route is not resumed"
            tokenizer = Tokenizer(self._services.fleet, self._target.name, self._body, self._services.options.max_wait)
            continuation = None if obstacle or stream is None else await stream.transcript.continuation(tokenizer)
            if stream is None or continuation is None:
                obstacle = obstacle or "its tokens could not be matched with its text"
                raise cannot_resume(f"{obstacle}: {cause}")
            stream.resume(continuation)
            delivered = len(stream.transcript.tokens)
        try:
            resumed = request.resume(delivered)
        except RequestError as error:
            raise self._error_for(error) from None
        if reply.response is not None:
            reply.resumptions += 1
        return resumed

    def _error_for(self, error: RequestError) -> HttpError:
        code, is_new = error.failure.code, not self._reply.attempts
        if is_new and (
            code == "queue_full" or (code == "deadline" and self._services.fleet.can_serve(self._target.model))
        ):
            return HttpError(429, f"the engines are overloaded: {error.failure.message}")
        return HttpError(503, f"no engine could serve the request: {error.failure}")

    def _response_id(self, engine: Engine) -> str:
        """Return the id under which an engine stores this response. Any gateway can tell the engine from it."""
        return f"resp_{engine.tag}{self._reply.own_id}"


def engine_of_response(fleet: Fleet, id: str) -> Engine:
    """Return the engine that has stored a response."""
    engine = fleet.engine_tagged(id.removeprefix("resp_")[:8])
    if engine is None or not fleet.workers_of(engine):
        raise HttpError(404, "no engine has a response with that id")
    return engine


def headers_for_engines(reply: Reply) -> dict[str, str]:
    given = reply.http.headers
    passed = {name: given[name] for name in _PASSED_HEADERS if name in given and is_plain_text(given[name])}
    return passed | {"X-Request-Id": reply.id}
