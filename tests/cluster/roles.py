"""The workers and the router of the failover test, each of which runs in a process of its own."""

import hashlib
import threading
import time
from itertools import count

import numpy as np

from kvratchet.runtime import BlockAllocator, Router, Status, Worker

BLOCKS, BLOCK_BYTES, BLOCKS_PER_REQUEST = 4096, 4096, 3
REQUESTS_PER_S = 20


def kv_of(payload):
    return np.frombuffer(hashlib.shake_128(payload).digest(BLOCKS_PER_REQUEST * BLOCK_BYTES), np.uint8)


def answer_to(kv):
    return hashlib.sha256(kv).digest()


def in_background(loop, *arguments):
    threading.Thread(target=loop, args=arguments, daemon=True).start()


class Engine:
    """A prefill or decode worker. Decode answers with a hash of the bytes that it got."""

    def __init__(self, node, role):
        self.memory = np.zeros((BLOCKS, BLOCK_BYTES), np.uint8)
        self.pool = node.register("kv", self.memory)
        self.allocator = BlockAllocator(self.pool)
        self.worker = Worker(node, role, coordinator="coordinator")
        self.held = {}
        in_background(self.serve)

    def serve(self):
        while True:
            for job in self.worker.changes(None):
                self.worker.progress()
                if job.active and job not in self.held:
                    self.begin(job, self.allocator.allocate(BLOCKS_PER_REQUEST))
                if job.active and (job.incoming or job.outgoing).poll() is Status.SUCCESS:
                    job.finish(answer_to(self.memory[self.held[job]]))
                if not job.active:
                    self.allocator.free(self.held.pop(job, []))

    def begin(self, job, blocks):
        self.held[job] = blocks
        if job.receiver_args:
            job.receiver(self.pool, blocks)
        else:
            self.memory[blocks] = kv_of(job.payload).reshape(-1, BLOCK_BYTES)
            job.sender(self.pool).send(blocks)


class Load:
    """A router that submits a steady load.

    It drives every third request by its own calls, so that a fault finds some of those calls unanswered.
    """

    def __init__(self, node):
        self.router = Router(node, coordinator="coordinator")
        self.requests, self.receipts, self.is_on = [], [], False
        self.ids = count()
        in_background(self.submit)
        in_background(self.drive)

    def submit(self):
        while True:
            time.sleep(1 / REQUESTS_PER_S)
            if self.is_on:
                id = next(self.ids)
                sizes = {"prompt_tokens": 48, "output_tokens": 4}
                self.requests.append(self.router.submit(id, **sizes, payload=b"%d" % id, assign=id % 3 > 0))

    def drive(self):
        while True:
            for request in self.router.changes(None):
                if int(request.id) % 3 == 0 and request.state == "running":
                    attempt, answer = request.attempt, answer_to(kv_of(request.id.encode()))
                    calls = attempt.release("prefill", kv=False), attempt.finish(answer)
                    self.receipts += [(request.id, receipt) for receipt in calls]

    def has_ended(self):
        return all(r.ended_at for r in self.requests) and all(receipt.outcome for _, receipt in self.receipts)

    def take(self):
        """Return and forget each request's id, its times, and its failure or else whether its answer is right."""
        requests, self.requests, self.receipts = self.requests, [], []
        return [
            (r.id, r.submitted_at, r.ended_at, str(r.failure or r.wait(0) == answer_to(kv_of(r.id.encode()))))
            for r in requests
        ]
