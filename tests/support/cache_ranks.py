"""An engine's rank with a tiered cache. The test stands in for its model through these commands."""

import atexit
import hashlib
import os
import signal

import torch

from kvratchet.runtime import CacheWorker, Node


def create(rank, world_size, leader, directory):
    node = Node(f"engine-{rank}")
    layers = [tuple(torch.zeros(8, 16, 2, 64, dtype=torch.bfloat16) for _ in "kv") for _ in range(4)]
    tensors = [tensor for layer in layers for tensor in layer]
    pool = node.register("kv", layers)
    worker = CacheWorker(node, pool, leader=leader, directory=directory, rank=rank, world_size=world_size)

    def compute(blocks):
        for tensor in tensors:
            tensor[blocks] = torch.randn(len(blocks), *tensor.shape[1:]).to(tensor.dtype)

    def digests(blocks):
        each = (torch.stack([tensor[block] for tensor in tensors]).view(torch.uint8) for block in blocks)
        return [hashlib.sha256(block.numpy()).hexdigest() for block in each]

    def die_in(call, on):
        real = getattr(os, call)

        def copy_one_block_then_die(*arguments):
            setattr(os, call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            return real(*arguments)

        if rank == on:
            setattr(os, call, copy_one_block_then_die)
        else:  # The group ends when the other rank dies. This rank's goodbye would race with the report of that death.
            atexit.register(os._exit, 0)

    torch.manual_seed(rank)
    disk = lambda: f"/proc/{os.getpid()}/fd/{worker._store.disk_descriptor()}"  # noqa: E731
    return {"compute": compute, "digests": digests, "die_in": die_in, "disk": disk}
