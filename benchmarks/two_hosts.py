"""Scattered blocks between two hosts, with the transports taking turns. Give both the same secret and options.

    KVRATCHET_SECRET=... python benchmarks/two_hosts.py 10.0.0.1                   # sends
    KVRATCHET_SECRET=... python benchmarks/two_hosts.py 10.0.0.2 --source 10.0.0.1 # receives, checks and reports

A room is timed from opening its receiver to its success.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from itertools import product
from statistics import median

import numpy as np

from kvratchet.runtime import Deadlines, Node, TransferError
from kvratchet.transports import MooncakeTransport, RdmaTransport, UnavailableError

DEADLINES = Deadlines(meet=600, queued=600, progress=600)
WORD_BYTES = 8


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("address", help="of this host, as the other reaches it")
    add("--source", help="the sending host's address; without it, this host sends")
    add("--port", type=int, default=7100, help="the sender listens on one for each transport, from this (7100)")
    add("--transports", nargs="+", default=["tcp", "rdma"], help="ratios are to the first (tcp rdma)")
    add("--mib", type=int, default=1024, help="moved in each room (1024)")
    add("--block-kib", type=int, nargs="+", default=[4, 32, 256], help="(4 32 256)")
    add("--rounds", type=int, default=7, help="after one that connects (7)")
    add("--device", help="this host's RDMA device; for mooncake, several with commas")
    add("--gid-index", type=int, help="for rdma")
    add("--cuda", action="store_true", help="keep this host's blocks on its GPU")
    add("--insecure", action="store_true", help="needed for mooncake, and without a secret")
    options = parser.parse_args()
    if min(options.mib, options.rounds, *options.block_kib) < 1 or options.mib * 1024 < max(options.block_kib):
        parser.error("sizes and --rounds are at least 1, and a block is no larger than --mib")
    return options


def control_address(host, port):
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def open_node(options, index):
    name = options.transports[index]
    configured = {
        "rdma": RdmaTransport(device=options.device, gid_index=options.gid_index),
        "mooncake": MooncakeTransport(devices=options.device),
    }
    role, port = ("receiver", 0) if options.source else ("sender", options.port + index)
    listen = control_address(options.address, port)
    return Node(role, transport=configured.get(name, name), listen=listen, insecure=options.insecure)


def make_blocks(options, kib):
    """Every word differs."""
    shape = options.mib * 1024 // kib, kib * 1024 // WORD_BYTES
    if options.cuda:
        import torch

        return torch.arange(shape[0] * shape[1], device="cuda").reshape(shape)
    return np.arange(shape[0] * shape[1]).reshape(shape)


def send(node, pool, id, sources):
    with node.sender(id, pool, deadlines=DEADLINES) as room:
        room.send(sources)
        room.wait()


def receive(node, pool, id, targets, source):
    start = time.perf_counter()
    with node.receiver(id, pool, targets, source=source, deadlines=DEADLINES) as room:
        room.wait()
        return time.perf_counter() - start


def measure(options, nodes, kib):
    """For each transport, its GiB/s in each round. They are empty on the sender."""
    blocks, speeds = make_blocks(options, kib), [[] for _ in nodes]
    pools = [node.register(str(kib), blocks) for node in nodes]
    for turn, (index, node) in product(range(options.rounds + 1), enumerate(nodes)):
        sources, targets = (np.random.default_rng([turn, side]).permutation(len(blocks)) for side in (0, 1))
        if not options.source:
            send(node, pools[index], f"{kib}-{turn}", sources)
            continue
        blocks[:] = -1
        source = control_address(options.source, options.port + index)
        seconds = receive(node, pools[index], f"{kib}-{turn}", targets, source)
        landed = blocks.cpu().numpy() if options.cuda else blocks
        if not (landed[targets] - sources[:, None] * landed.shape[1] == np.arange(landed.shape[1])).all():
            sys.exit(f"{options.transports[index]} moved wrong bytes")
        speeds[index] += [landed.nbytes / 2**30 / seconds] * bool(turn)
    for pool in pools:
        pool.close()
    return speeds


def main(options):
    with ExitStack() as stack:
        nodes = [stack.enter_context(open_node(options, index)) for index in range(len(options.transports))]
        for kib in dict.fromkeys(options.block_kib):
            speeds = measure(options, nodes, kib)
            for name, its in zip(options.transports, speeds, strict=True) if options.source else ():
                ratio = median(ours / first for ours, first in zip(its, speeds[0], strict=True))
                print(f"{kib:5} KiB  {name:10} {median(its):8.3f} GiB/s  {ratio:6.2f} times {options.transports[0]}")


if __name__ == "__main__":
    try:
        main(parse())
    except (TransferError, UnavailableError, ValueError) as error:
        sys.exit(str(error))
