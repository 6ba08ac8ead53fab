"""A small serving cluster of real processes. Needs `torch`, `transformers` 5.27 or later, and `aiohttp`.

    python examples/serve.py [PORT]
    curl -N localhost:8000/v1/completions -d '{"prompt": "The capital of France is", "stream": true}'
    curl localhost:8000/workers

It starts a coordinator, two prefill workers and a decode worker, and is itself the HTTP front end. Kill a prefill
worker while requests run: they are retried on the other, and no token changes.
"""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from model import MODEL
from serve_answers import OwnWorkers
from serve_http import make_app, open_session, serve_until, stop_on_signals
from transformers import AutoTokenizer

from kvratchet.runtime import Node, Router

WORKERS = {"prefill-0": "prefill", "prefill-1": "prefill", "decode-0": "decode"}


async def serve(coordinator, listener, processes):
    """Wait until all workers are serving, and then serve HTTP until a signal arrives."""
    stop, tokenizer = stop_on_signals(), AutoTokenizer.from_pretrained(MODEL)
    async with open_session() as session, Node("front-end") as node, Router(node, coordinator=coordinator) as router:
        while not stop.is_set() and sum(worker.serving for worker in await router.workers_async()) < len(WORKERS):
            if any(process.poll() is not None for process in processes):
                sys.exit("a worker did not start")
            await asyncio.sleep(0.2)
        await serve_until(stop, make_app(router, OwnWorkers(router, session, tokenizer)), listener)


def main(port=8000):
    def start(name, *arguments, **options):
        process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], **options))
        stack.callback(process.terminate)
        print(f"{name} is process {process.pid}", flush=True)
        return process

    listener, worker = socket.create_server(("127.0.0.1", int(port))), Path(__file__).with_name("serve_worker.py")
    with ExitStack() as stack:
        command = "-m", "kvratchet.cli", "coordinator", "--listen", "tcp://127.0.0.1:0"
        address = start("coordinator", *command, stdout=subprocess.PIPE, text=True).stdout.readline().strip()
        processes = [start(name, worker, role, name, address) for name, role in WORKERS.items()]
        asyncio.run(serve(address, listener, processes))


if __name__ == "__main__":
    main(*sys.argv[1:])
