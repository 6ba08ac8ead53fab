"""A tour: two real processes, their logs replayed, and a simulation."""

import multiprocessing
import tempfile
from argparse import Namespace
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..events.reading import read_log
from ..runtime import Node, Status
from ..sim.cluster import Cluster, make_world
from ..sim.generator import generate_conversations
from ..sim.replay import replay
from ..sim.scenario import Scenario
from ..sim.story import tell
from ..sim.summary import summarise
from .output import complain
from .replay import print_replay
from .sim import print_summary

_SHAPE = (8, 256, 16, 1024)  # layers, blocks, tokens, width
_SOURCE = list(range(0, 256, 2))
_DESTINATION = list(range(255, 127, -1))
_PATIENCE_S = 30


def _kv() -> NDArray[np.uint16]:
    """Both processes can make it, so decode can check what it gets."""
    return np.random.default_rng(7).integers(2**16, size=_SHAPE, dtype=np.uint16)


def _check(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"kvratchet: the demo failed: {what}")


def _prefill(log: Path, decode: Connection) -> None:
    with Node("prefill-0", log=log) as node:
        kv = node.register("kv", list(_kv()))
        decode.send(node.address)
        with node.sender("hello", kv) as room:
            room.send(_SOURCE[:64], last=False)
            room.send(_SOURCE[64:], metadata=b"first token")
            room.wait(_PATIENCE_S)
        with node.sender("doomed", kv) as room:
            room.send([1], last=False)
            room.wait_releasable(_PATIENCE_S)
            room.send([3])
            _check(room.poll() is Status.FAILED, "the aborted room is not failed on the sender")
            decode.send(f"prefill sent its last chunk anyway, and its room is still FAILED ({room.failure})")


def _decode(log: Path, prefill: Connection) -> None:
    layers = np.zeros(_SHAPE, dtype=np.uint16)
    with Node("decode-0", log=log) as node:
        kv = node.register("kv", list(layers))
        source = prefill.recv()
        with node.receiver("hello", kv, _DESTINATION, source=source) as room:
            room.wait(_PATIENCE_S)
            _check(np.array_equal(layers[:, _DESTINATION], _kv()[:, _SOURCE]), "the blocks differ")
            _check(not layers[:, : min(_DESTINATION)].any(), "other blocks were written")
            size = len(_DESTINATION) * layers[:, 0].nbytes
            print(f"decode got {len(_DESTINATION)} blocks and {room.metadata} from {source}")
            print(f"all {size:,} bytes are right, and no other block was touched")
        with node.receiver("doomed", kv, [0, 1], source=source) as room:
            while Status.FAILED < room.poll() < Status.TRANSFERRING:
                node.changes(_PATIENCE_S)
            room.abort("the client left")
            room.wait_releasable(_PATIENCE_S)
            print("decode aborted a second room in mid-transfer", prefill.recv(), sep="\n")
            _check(room.poll() is Status.FAILED, "the aborted room is not failed on the receiver")
            print(f"decode's room is {room.poll().name} too, and its blocks are releasable", flush=True)


def _run_processes(work: dict[Path, Callable[[Path, Connection], None]]) -> bool:
    context = multiprocessing.get_context("spawn")
    ends = context.Pipe()
    processes = [
        context.Process(target=target, args=(log, end), daemon=True)
        for (log, target), end in zip(work.items(), ends, strict=True)
    ]
    for process, end in zip(processes, ends, strict=True):
        process.start()
        end.close()
    for process in processes:
        process.join(_PATIENCE_S)
    return all(process.exitcode == 0 for process in processes)


def run(arguments: Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, "prefill-0.db"), Path(folder, "decode-0.db")]
        print("1. A prefill and a decode process move KV blocks over TCP\n", flush=True)
        if not _run_processes({logs[0]: _prefill, logs[1]: _decode}):
            complain("the demo's processes did not finish")
            return 1
        print("\n2. The aborted room, from both logs (kvratchet story)\n")
        print(tell("doomed", lambda: (record for log in logs for record in read_log(log))))
        print("\n3. Both logs, replayed through the machines (kvratchet replay)\n")
        print_replay(replayed := replay(logs))
    print("\n4. Generated chat traffic on a simulated cluster, with default timings (kvratchet sim)\n")
    trace = generate_conversations(seed=0)
    simulated = Cluster(Scenario(), trace, make_world(Scenario(), trace, seed=0)).run()
    print_summary(summarise(simulated, Scenario(), trace))
    return 1 if replayed.mismatches or simulated.violations else 0
