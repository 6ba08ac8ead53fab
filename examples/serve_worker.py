"""A prefill or a decode worker of `serve.py`.

    python examples/serve_worker.py prefill|decode NAME COORDINATOR

The coordinator assigns the requests. Tokens do not pass through it: the front end fetches them from the decode worker.
"""

import asyncio
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from aiohttp import web
from model import PagedCache, blocks_for, load_model, next_token, prefill_into

from kvratchet.runtime import Node, Status, TransferError, Worker


def prefill(node, coordinator, model, cache):
    """Serve as a prefill worker: open each job's room, compute once the receiver is ready, and then finish."""
    worker = Worker(node, "prefill", coordinator=coordinator)
    while True:
        for job in worker.changes(timeout=None):
            if job.active and job.outgoing is None:
                job.sender(cache.pool)
            elif job.active and job.outgoing.poll() is Status.WAITING_FOR_INPUT:
                prefill_into(job.outgoing, model, cache, json.loads(job.payload))
                job.first_token()
            elif job.active and job.outgoing.poll() is Status.SUCCESS:
                job.finish()


class Decoder:
    """A decode worker. It receives each job's KV, and generates when the front end asks for the tokens."""

    def __init__(self, node, coordinator, model, cache):
        self.model, self.cache = model, cache
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.worker = Worker(node, "decode", coordinator=coordinator, port=self.listener.getsockname()[1])
        self.engine = ThreadPoolExecutor(1)
        self.receiving, self.ready = {}, {}

    async def run(self):
        app = web.Application()
        app.router.add_get("/tokens", self.stream)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self.listener).start()
        while True:
            for job in await self.worker.changes_async(timeout=None):
                if job.active and job.incoming is None:
                    self.receiving[job] = asyncio.create_task(self.receive(job, job.receiver(self.cache.pool)))
                elif not job.active and job in self.receiving:
                    self.receiving.pop(job).cancel()
                    self.ready.pop((job.request, str(job.attempt)), None)

    async def receive(self, job, room):
        """Receive a job's KV, and keep it until the front end asks for the tokens."""
        blocks = await self.cache.blocks.allocate_async(blocks_for(job.prompt_tokens), timeout=None)
        try:
            room.receive(blocks)
            with suppress(TransferError):  # The job fails with its room, and the coordinator retries it.
                await room.wait_async()
                self.ready[job.request, str(job.attempt)] = job, self.cache.load(blocks, job.prompt_tokens)
                job.first_token()
        finally:
            self.cache.blocks.free(blocks)

    async def stream(self, http):
        """Generate a job's answer, and stream it as one token id on each line."""
        job, past = self.ready.pop((http.query["request"], http.query["attempt"]), (None, None))
        if job is None:
            raise web.HTTPNotFound
        try:
            await (response := web.StreamResponse()).prepare(http)
            token, loop = int(job.incoming.metadata), asyncio.get_running_loop()
            for count in range(1, job.output_tokens + 1):
                await response.write(b"%d\n" % token)
                if token == self.model.config.eos_token_id or count == job.output_tokens or not job.active:
                    break
                token = await loop.run_in_executor(self.engine, next_token, self.model, past, token)
                self.worker.progress()
            job.finish(b"stop" if token == self.model.config.eos_token_id else b"length")
            return response
        finally:
            job.fail("its stream was cut off")  # This does nothing if the job has finished.


def main(role, name, coordinator):
    torch.set_num_threads(1)
    model = load_model()
    with suppress(KeyboardInterrupt), Node(name) as node:
        parts = node, coordinator, model, PagedCache(node, model.config)
        prefill(*parts) if role == "prefill" else asyncio.run(Decoder(*parts).run())


if __name__ == "__main__":
    main(*sys.argv[1:])
