"""1 GiB of scattered blocks between two processes, beside a plain socket, Mooncake and NIXL.

    unshare --map-root-user --net python benchmarks/throughput.py

Mooncake and NIXL listen on every address, without authentication, so this runs only where there is no
network but loopback. Ours is timed from opening the rooms to success, with the log on. The others are
timed at the writer, which already knows both lists of blocks.
"""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from itertools import chain
from statistics import median

import numpy as np
from measuring import require_own_network

from kvratchet.runtime import Node
from kvratchet.transports import TcpTransport

TOTAL, SIZES, ROUNDS = 2**30, (4 * 2**10, 32 * 2**10, 256 * 2**10), 7
MOONCAKE_BATCH = 2048  # larger ones fail over TCP


class Socket:
    """One contiguous `sendall`, whatever the block size."""

    def __init__(self, memory, writes, swap):
        self.memory = memory
        with socket.create_server(("127.0.0.1", 0)) as server:
            theirs = swap(server.getsockname())
            self.connection = socket.create_connection(theirs) if writes else server.accept()[0]

    def write(self, size, here, there, turn):
        self.connection.sendall(self.memory)
        self.connection.recv(1)

    def read(self, size, there, turn):
        self.connection.recv_into(self.memory, 0, socket.MSG_WAITALL)
        self.connection.sendall(b"!")


class Tcp:
    """A node with its defaults."""

    def transport(self):
        return "tcp"

    def __init__(self, memory, writes, swap):
        name = "prefill" if writes else "decode"
        self.node = Node(name, log=f"{name}-{type(self).__name__}.db", transport=self.transport())
        self.pools = {size: self.node.register(str(size), memory.reshape(-1, size)) for size in SIZES}
        self.source = swap(self.node.address)

    def write(self, size, here, there, turn):
        with self.node.sender(turn, self.pools[size]) as room:
            room.send(here)
            room.wait()

    def read(self, size, there, turn):
        with self.node.receiver(turn, self.pools[size], there, source=self.source) as room:
            room.wait()


class OneConnection(Tcp):
    def transport(self):
        return TcpTransport(connections=1)


class NixlPlugin(Tcp):
    """Within one host, UCX copies straight into the other process."""

    def transport(self):
        return "nixl"


class NixlPluginOverTcp(Tcp):
    def transport(self):
        os.environ["UCX_TLS"] = "tcp"
        logging.disable(logging.WARNING)
        return "nixl"


class Mooncake:
    def __init__(self, memory, writes, swap):
        from mooncake.engine import TransferEngine

        self.engine, self.base = TransferEngine(), memory.ctypes.data
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(self.base, TOTAL) == 0
        self.peer, self.their_base = swap((f"127.0.0.1:{self.engine.get_rpc_port()}", self.base))

    def write(self, size, here, there, turn):
        ours, theirs = (self.base + here * size).tolist(), (self.their_base + there * size).tolist()
        for first in range(0, len(ours), MOONCAKE_BATCH):
            some = slice(first, first + MOONCAKE_BATCH)
            assert (
                self.engine.batch_transfer_sync_write(self.peer, ours[some], theirs[some], [size] * len(ours[some]))
                == 0
            )

    def read(self, size, there, turn):
        pass


class Nixl:
    ucx_transports = "all"

    def __init__(self, memory, writes, swap):
        os.environ.update(UCX_TLS=self.ucx_transports, UCX_NET_DEVICES="lo")
        from nixl._api import nixl_agent

        self.agent, self.base = nixl_agent("prefill" if writes else "decode"), memory.ctypes.data
        self.agent.register_memory([(self.base, TOTAL, 0, "")], "DRAM")
        metadata, self.their_base = swap((self.agent.get_agent_metadata(), self.base))
        self.peer = self.agent.add_remote_agent(metadata)

    def write(self, size, here, there, turn):
        def descriptors(addresses):
            table = np.zeros((len(addresses), 3), np.uint64)
            table[:, 0], table[:, 1] = addresses, size
            return self.agent.get_xfer_descs(table, "DRAM")

        ours, theirs = descriptors(self.base + here * size), descriptors(self.their_base + there * size)
        handle = self.agent.initialize_xfer("WRITE", ours, theirs, self.peer)
        state = self.agent.transfer(handle)
        while state == "PROC":
            time.sleep(0.001)  # its own thread makes progress, and needs the core
            state = self.agent.check_xfer_state(handle)
        assert state == "DONE"
        self.agent.release_xfer_handle(handle)

    def read(self, size, there, turn):
        pass


class NixlOverTcp(Nixl):
    ucx_transports = "tcp"


RATIOS = [
    (Tcp, Socket),
    (Tcp, OneConnection),
    (Tcp, NixlOverTcp),
    (Tcp, Mooncake),
    (NixlPlugin, Nixl),
    (NixlPluginOverTcp, NixlOverTcp),
]


def serve(contender, writes, partner, orders, folder):
    def swap(ours):
        partner.send(ours)
        return partner.recv()

    os.chdir(folder)
    os.environ.update(MC_LOG_LEVEL="ERROR", NIXL_LOG_LEVEL="ERROR")
    words = np.arange(TOTAL // 8, dtype=np.uint64)
    side = contender(words.view(np.uint8), writes, swap)
    while True:
        size, turn = orders.recv()
        here, there = (np.random.default_rng([turn, end]).permutation(TOTAL // size) for end in (0, 1))
        if not writes:
            words.fill(0)
        swap("ready")
        start = time.perf_counter()
        side.write(size, here, there, turn) if writes else side.read(size, there, turn)
        seconds = time.perf_counter() - start
        swap("done")
        if not writes and contender is not Socket:
            last_words = words.reshape(-1, size // 8)[there, -1]
            assert np.array_equal(last_words, (here + 1) * (size // 8) - 1), f"{contender.__name__} moved wrong bytes"
        orders.send(seconds)


class Pair:
    """Its processes are stopped between its turns, so that no contender's threads slow another."""

    def __init__(self, contender, folder):
        context = multiprocessing.get_context("spawn")
        self.orders, self.processes = [], []
        for writes, partner in zip((True, False), context.Pipe(), strict=True):
            ours, theirs = context.Pipe()
            self.orders.append(ours)
            self.processes.append(context.Process(target=serve, args=(contender, writes, partner, theirs, folder)))
            self.processes[-1].start()

    def gib_per_s(self, size, turn):
        self.signal(signal.SIGCONT)
        for orders in self.orders:
            orders.send((size, turn))
        seconds = max([orders.recv() for orders in self.orders])
        self.signal(signal.SIGSTOP)
        return TOTAL / 2**30 / seconds

    def signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)


def compare(ratios, sizes, rounds):
    """Print the speed of each contender in `ratios`, and the median ratio of each pair."""
    with tempfile.TemporaryDirectory() as folder:
        pairs = {contender: Pair(contender, folder) for contender in dict.fromkeys(chain(*ratios))}
        try:
            turns = iter(range(1000))
            for pair in pairs.values():
                pair.gib_per_s(SIZES[-1], next(turns))  # connects
            for size in sizes:
                rows = [{c: pair.gib_per_s(size, next(turns)) for c, pair in pairs.items()} for _ in range(rounds)]
                speeds = (f"{c.__name__} {median(row[c] for row in rows):.2f}" for c in pairs)
                print(f"{size // 1024:3} KiB, GiB/s: {', '.join(speeds)}")
                for ours, other in ratios:
                    ratio = median(row[ours] / row[other] for row in rows)
                    print(f"  {f'{ours.__name__} over {other.__name__}':36}{ratio:5.2f}", flush=True)
        finally:
            for pair in pairs.values():
                pair.signal(signal.SIGKILL)


if __name__ == "__main__":
    require_own_network()
    compare(RATIOS, SIZES, ROUNDS)
