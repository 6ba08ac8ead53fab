"""The gateway's routes, and its API key. A path that is not listed here never reaches an engine."""

import asyncio
import hmac
import logging
import re
from functools import partial

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from .bodies import Body
from .connections import Connections
from .engine import Engine
from .engine_client import CallError
from .errors import HttpError, error_for
from .exchange import Exchange, Services, engine_of_response, headers_for_engines
from .reply import Reply
from .sizing import IN_A_THREAD_BYTES

COMPUTED = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    *("/v1/score", "/v1/rerank", "/v2/rerank", "/score", "/rerank", "/classify", "/pooling"),
)
"""The routes whose requests go through the coordinator."""
TOKENIZING = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
"""The routes that cost an engine no computing, so that any engine of the model serves them at once."""
_PROBES = ("/health", "/ready", "/metrics")
_STORED_RESPONSE = re.compile(r"/v1/responses/(resp_[0-9a-f]{40})(/cancel)?")
_DIRECT_CALL_S = 30

_logger = logging.getLogger("kvratchet")


class Routes:
    """Answers each HTTP request."""

    def __init__(self, services: Services, connections: Connections) -> None:
        self.exchanges: set[Exchange] = set()
        self.open_replies = 0
        self.is_draining = False
        """Whether `/ready` is off. Connections are then closed after each answer."""
        self.is_closed = False
        """Whether new requests are refused."""
        self._services, self._connections = services, connections
        self._key = (services.options.api_key or "").encode(errors="surrogateescape")
        services.telemetry.open_requests.set_function(lambda: self.open_replies)

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        reply, path = Reply(http), http.path
        with self._connections.serving(http):
            if path in _PROBES:
                await self._answer_probe(reply)
            else:
                await self._answer_and_record(reply)
        response = reply.response if reply.response is not None else web.Response(status=400)
        if self.is_draining or not (http.content.at_eof() and reply.is_complete):
            response.force_close()
        return response

    async def _answer_probe(self, reply: Reply) -> None:
        if reply.http.path == "/metrics":
            reply.give(200, await asyncio.to_thread(self._services.telemetry.exposition), CONTENT_TYPE_LATEST)
        elif reply.http.path == "/ready" and (self.is_draining or not self._services.fleet.is_ready()):
            await reply.fail(HttpError(503, "it is shutting down" if self.is_draining else "no model can be served"))
        else:
            reply.give(200, b"{}")

    async def _answer_and_record(self, reply: Reply) -> None:
        path = reply.http.path
        self.open_replies += 1
        try:
            try:
                await self._answer(reply)
            except HttpError as error:
                await reply.fail(error)
            except (ConnectionError, web.RequestPayloadError):
                raise
            except Exception:
                _logger.exception("request %s failed in the gateway", reply.id)
                await reply.fail(HttpError(500, "the gateway has failed; its output has the cause"))
        except (ConnectionError, web.RequestPayloadError):  # The client has left, or has garbled its body.
            pass
        finally:
            self.open_replies -= 1
            is_listed = path in COMPUTED or path in TOKENIZING or path in ("/v1/models", "/workers")
            self._services.telemetry.record(reply, path if is_listed else "other")

    async def _answer(self, reply: Reply) -> None:
        http, fleet = reply.http, self._services.fleet
        self._check_key(http)
        if self.is_closed:
            raise HttpError(503, "the gateway is shutting down")
        method, path = http.method, http.path
        if method == "POST" and path in COMPUTED:
            self.exchanges.add(exchange := Exchange(self._services, reply, await self._body_of(http)))
            try:
                await exchange.serve()
            finally:
                self.exchanges.remove(exchange)
        elif method == "POST" and path in TOKENIZING:
            body = await self._body_of(http)
            target = fleet.target(body.get("model", str) or None)
            reply.model = target.name
            await _ask_any(target.engines_in_turn(), msgspec.json.encode(body.fields), reply)
        elif method == "GET" and path == "/v1/models":
            reply.give(200, msgspec.json.encode({"object": "list", "data": fleet.cards()}))
        elif method == "GET" and path.startswith("/v1/models/"):
            target = fleet.target(path.removeprefix("/v1/models/"))
            reply.give(200, msgspec.json.encode(target.engines[0].cards[target.name]))
        elif method == "GET" and path == "/workers":
            reply.give(200, msgspec.json.encode(fleet.describe_workers()))
        elif (stored := _STORED_RESPONSE.fullmatch(path)) and method == ("POST" if stored[2] else "GET"):
            await _ask_any([engine_of_response(fleet, stored[1])], b"" if stored[2] else None, reply)
        elif path in (*COMPUTED, *TOKENIZING):
            raise HttpError(405, "this route takes POST")
        else:
            raise HttpError(404, "the gateway has no such route")

    def _check_key(self, http: web.BaseRequest) -> None:
        if not self._key:
            return
        scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", ""))
        if not any(hmac.compare_digest(key.encode(errors="surrogateescape"), self._key) for key in given):
            raise HttpError(401, "give the gateway's API key, as in Authorization: Bearer KEY")

    async def _body_of(self, http: web.BaseRequest) -> Body:
        data = await self._connections.read_body(http)
        parse = partial(Body, data, allow_media_urls=self._services.options.allow_media_urls)
        return await asyncio.to_thread(parse) if len(data) > IN_A_THREAD_BYTES else parse()


async def _ask_any(engines: list[Engine], body: bytes | None, reply: Reply) -> None:
    """Give the client the answer of the first engine that has one."""
    failure = "none is up"
    for engine in engines:
        try:
            status, answer = await engine.fetch(
                reply.http.path, body, headers=headers_for_engines(reply), timeout=_DIRECT_CALL_S
            )
        except (CallError, TimeoutError) as error:
            failure = f"{engine.name}: {str(error) or 'it did not answer in time'}"
            continue
        reply.workers = [engine.name]
        if status == 200:
            return reply.give(200, answer)
        if isinstance(meaning := error_for(status, answer, engine.name, None), HttpError):
            raise meaning
        failure = str(meaning)
    raise HttpError(503, f"no engine could serve the request: {failure}")
