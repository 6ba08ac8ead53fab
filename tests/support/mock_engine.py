"""An HTTP server that answers as vLLM does, with a made-up model whose next token depends on all tokens before it.

A prompt's tokens are its bytes. The model writes words, special tokens, and characters that take several tokens. Like
vLLM, it holds back half a character and text that may begin a stop string.
"""

import asyncio
import json
import threading
import time
import zlib

from aiohttp import web

WORDS = [b" the", b" cat", b" sat", b" on", b" a", b" mat", b".", b"\n", b" and", b" ran", b' "hi"', b" x\xc3"]
CONTEXT_TOKENS = 80
SPECIAL = 256 + len(WORDS)
PIECES = [bytes([byte]) for byte in range(256)] + WORDS + [b"<|pad|>"]
_FOLLOWING = {0xC3: 0xA9, 0xE6: 0x97, 0x97: 0xA5}
"""The bytes that complete é and 日."""

_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, daemon=True).start()


def _run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop).result(30)


def next_token(tokens, specials):
    if following := _FOLLOWING.get(PIECES[tokens[-1]][-1]):
        return following
    choices = [*range(256, SPECIAL + specials), 0xE6]
    return choices[zlib.crc32(repr(tokens).encode()) % len(choices)]


def text_of(tokens, skip_special=True):
    return b"".join(PIECES[token] for token in tokens if not (skip_special and token == SPECIAL)).decode(
        errors="replace"
    )


def prompts_of(body):
    if "input_ids" in body:
        return [body["input_ids"]]
    if "messages" in body:
        return [list("".join(f"{m['role']}: {m['content']}\n" for m in body["messages"]).encode() + b"assistant:")]
    prompt = body["prompt"]
    several = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
    return [list(each.encode()) if isinstance(each, str) else each for each in several]


class MockEngine:
    """A running engine. Tests set its attributes to make it misbehave, and read `requests` to see what it got."""

    def __init__(self, *models, adapters=(), api_key=None, kv_format=None, has_connector=True, start=True):
        self.models, self.adapters, self.api_key, self.kv_format = models, list(adapters), api_key, kv_format
        self.port, self.starts, self.event_sources, self.has_connector = 0, 0, {}, has_connector
        self.reset()
        self.start()
        if not start:
            self.stop()

    def reset(self):
        self.requests, self.seen = [], []
        self.step_s, self.tokens_per_event, self.specials, self.slots = 0.0, 1, False, None
        self.has_metrics, self.fault = True, None
        """A function of a request's body and its number of tokens so far. It returns a fault, or an event to await."""
        self.answer = None
        """A function that returns the response to give in place of generating."""
        self.default_limit = self.highest_limit = None
        """What a generation config may set: the limit of a chat that has none, and a limit on all answers."""
        self.is_frozen, self.running, self.waiting, self.generated = False, 0, 0, 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def name(self):
        return f"127.0.0.1:{self.port}"

    def start(self):
        async def start():
            self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.001)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
            self.port, self.starts = self._runner.addresses[0][1], self.starts + 1

        _run(start())

    def stop_listening(self):
        """Close the port and leave the open requests as they are, as vLLM does after SIGTERM."""
        _run(next(iter(self._runner.sites)).stop())
        _loop.call_soon_threadsafe(self._runner.server.pre_shutdown)

    def stop(self):
        if self._runner.server is not None:
            _run(self._runner.cleanup())

    async def _handle(self, http):
        while self.is_frozen:
            await asyncio.sleep(0.01)
        path = http.path
        if self.api_key and path.startswith("/v1") and http.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if http.method == "GET":
            return self._get(path)
        body = json.loads(b"".join([part async for part in http.content.iter_any()]) or b"{}")
        if path == "/tokenize":
            return web.json_response(self._tokenized(body))
        if path == "/detokenize":
            return web.json_response(self._detokenized(body))
        if body.get("kv_transfer_params") == {"describe": True}:
            described = {"kv_format": self.kv_format} if self.has_connector else None
            return web.json_response({"kv_transfer_params": described})
        if body.get("min_tokens") and body["min_tokens"] > (limit := self._limit(body, prompts_of(body)[0])):
            return self._refusal(f"min_tokens must be less than or equal to max_tokens={limit}, got too many.")
        self.requests.append({"path": path, "headers": http.headers, **body})
        if self.answer and (response := self.answer(body)) is not None:
            return response
        if not path.endswith("completions"):
            return web.json_response(
                {"id": body.get("request_id"), "path": path, "engine": self.name, "metadata": body.get("metadata")}
            )
        self.waiting += 1
        try:
            while self.slots is not None and self.running >= self.slots:
                await asyncio.sleep(0.005)
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            return await self._generate(http, body)
        finally:
            self.running -= 1

    def _get(self, path):
        cards = [{"id": name, "parent": None, "max_model_len": CONTEXT_TOKENS} for name in self.models]
        cards += [{"id": name, "parent": self.models[0]} for name in self.adapters]
        metrics = f"\nvllm:num_requests_waiting {self.waiting}\nvllm:generation_tokens_total {self.generated}\n"
        answers = {"/health": {}, "/v1/models": {"data": cards}, "/kv_event_sources": self.event_sources}
        if path == "/metrics":
            return web.Response(text=metrics * self.has_metrics)
        return web.json_response(answers.get(path, {"path": path, "engine": self.name}))

    def _refusal(self, message):
        return web.json_response({"error": {"message": message, "code": 400}}, status=400)

    def _limit(self, body, prompt):
        default = (self.default_limit or max(8, CONTEXT_TOKENS - len(prompt))) if "messages" in body else 16
        limit = body.get("max_tokens") or default
        return min(limit, self.highest_limit or limit)

    def _tokenized(self, body):
        return {"tokens": prompts_of(body)[0]}

    def _detokenized(self, body):
        return {"prompt": text_of(body["tokens"], skip_special=False)}

    def _printable(self, text, whole):
        """Return the text that may be sent, given that of the step before and that of all the tokens."""
        return text if whole.endswith("\ufffd") else whole

    def _lag(self, text, stops):
        """Return how many characters to hold back because of stop strings, or None to send no event yet."""
        return max(map(len, stops), default=1) - 1

    def _as_sent(self, event, body, usage):
        return event

    async def _steps(self, body, prompt):
        """Yield each event's new tokens, new text and finish reason, or the name of a fault."""
        stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
        limit = self._limit(body, prompt)
        output, text, sent, reported = [], "", 0, 0
        while True:
            if self.fault and len(output) == reported and (fault := self.fault(body, len(output))):
                while isinstance(fault, threading.Event) and not fault.is_set():
                    await asyncio.sleep(0.01)
                if not isinstance(fault, threading.Event):
                    yield fault
            await asyncio.sleep(self.step_s)
            while self.is_frozen:
                await asyncio.sleep(0.01)
            output.append(next_token(prompt + output, self.specials))
            self.generated += 1
            text = self._printable(text, text_of(output))
            ends = [text.index(stop) for stop in stops if stop in text]
            reason = "stop" if ends else "length" if len(output) >= limit else None
            lag = self._lag(text, stops)
            if reason or (len(output) - reported >= self.tokens_per_event and lag is not None):
                end = min(ends) if ends else len(text) if reason else max(sent, len(text) - lag)
                yield output[reported:], text[sent:end], reason
                sent, reported = end, len(output)
            if reason:
                return

    async def _generate(self, http, body):
        is_chat, prompts, transfer = "messages" in body, prompts_of(body), body.get("kv_transfer_params") or {}
        transfer = transfer if self.has_connector else {}
        id = f"{'chat' * is_chat}cmpl-{http.headers.get('X-Request-Id')}"
        head = {
            "id": id,
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "model": body.get("model"),
        }
        head["created"] = time.time_ns()
        cached = max((len(each) for each in self.seen if prompts[0][: len(each)] == each), default=0)
        self.seen.append(prompts[0])
        usage = {"prompt_tokens": sum(map(len, prompts)), "completion_tokens": 0}
        usage["prompt_tokens_details"] = {
            "cached_tokens": len(prompts[0]) if transfer.get("do_remote_prefill") else cached
        }
        stream, texts, with_ids = None, [], body.get("return_token_ids")

        async def send(event):
            nonlocal stream
            if stream is None and body.get("stream"):
                await (stream := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(http)
            if stream is not None:
                data = event if type(event) is bytes else json.dumps(self._as_sent(event, body, usage)).encode()
                await stream.write(b"data: %s\n\n" % data)

        async def go_wrong(fault):
            if fault == "abort":
                await send(head | {"choices": [{"index": 0, "text": "", "finish_reason": "abort"}]})
            elif isinstance(fault, int):
                await send({"error": {"message": f"failed on {body.get('prompt')}", "code": fault}})
            elif fault == "hang":
                await asyncio.Future()
            if fault == "die" or stream is None:
                http.transport.close()
                await asyncio.Future()
            await send(b"[DONE]")
            return stream

        if is_chat:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            await send(head | {"choices": [role], "prompt_token_ids": prompts[0] if with_ids else None})
        for index, prompt in enumerate(prompts):
            texts.append("")
            first = {} if is_chat else {"prompt_token_ids": prompt if with_ids else None}
            async for step in self._steps(body, prompt):
                if not isinstance(step, tuple):
                    return await go_wrong(step)
                tokens, text, reason = step
                usage["completion_tokens"] += len(tokens)
                choice = {"index": index, "finish_reason": reason, "token_ids": tokens if with_ids else None, **first}
                await send(head | {"choices": [choice | ({"delta": {"content": text}} if is_chat else {"text": text})]})
                texts[-1], first = texts[-1] + text, dict.fromkeys(first)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        if self.fault and (fault := self.fault(body, "end")):
            return await go_wrong(fault)
        if stream is None:
            room = transfer.get("room", {}) | {"source": f"{self.name}#{self.starts}"}
            answer = (
                {"do_remote_prefill": True, "room": room, "ready": True} if transfer.get("do_remote_decode") else None
            )
            choices = [{"index": index, "text": text, "finish_reason": reason} for index, text in enumerate(texts)]
            return web.json_response(head | {"choices": choices, "usage": usage, "kv_transfer_params": answer})
        if (body.get("stream_options") or {}).get("include_usage"):
            await send(head | {"choices": [], "usage": usage})
        await send(b"[DONE]")
        return stream
