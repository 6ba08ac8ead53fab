"""Two real processes move blocks, and abort a room."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...runtime import Node, Status
from .checking import TIMEOUT_S, check

_SHAPE = (8, 256, 16, 1024)  # layers, blocks, tokens, width
_SOURCE = list(range(0, 256, 2))
_DESTINATION = list(range(255, 127, -1))


def _make_kv() -> NDArray[np.uint16]:
    """Return the KV data to send. It is the same in both processes, so decode can check what it receives."""
    return np.random.default_rng(7).integers(2**16, size=_SHAPE, dtype=np.uint16)


def _prefill(log: Path, decode: Connection) -> None:
    with Node("prefill-0", log=log) as node:
        kv = node.register("kv", list(_make_kv()))
        decode.send(node.address)
        with node.sender("hello", kv) as room:
            room.send(_SOURCE[:64], last=False)
            room.send(_SOURCE[64:], metadata=b"first token")
            room.wait(TIMEOUT_S)
        with node.sender("doomed", kv) as room:
            room.send([1], last=False)
            room.wait_releasable(TIMEOUT_S)
            room.send([3])
            check(room.poll() is Status.FAILED, "the aborted room is not failed on the sender")
            decode.send(f"prefill sent its last chunk anyway, and its room is still FAILED ({room.failure})")


def _decode(log: Path, prefill: Connection) -> None:
    layers = np.zeros(_SHAPE, dtype=np.uint16)
    with Node("decode-0", log=log) as node:
        kv = node.register("kv", list(layers))
        source = prefill.recv()
        with node.receiver("hello", kv, _DESTINATION, source=source) as room:
            room.wait(TIMEOUT_S)
            check(np.array_equal(layers[:, _DESTINATION], _make_kv()[:, _SOURCE]), "the blocks differ")
            check(not layers[:, : min(_DESTINATION)].any(), "other blocks were written")
            size = len(_DESTINATION) * layers[:, 0].nbytes
            print(f"decode got {len(_DESTINATION)} blocks and {room.metadata} from {source}")
            print(f"all {size:,} bytes are right, and no other block was touched")
        with node.receiver("doomed", kv, [0, 1], source=source) as room:
            while Status.FAILED < room.poll() < Status.TRANSFERRING:
                node.changes(TIMEOUT_S)
            room.abort("the client left")
            room.wait_releasable(TIMEOUT_S)
            print("decode aborted a second room in mid-transfer", prefill.recv(), sep="\n")
            check(room.poll() is Status.FAILED, "the aborted room is not failed on the receiver")
            print(f"decode's room is {room.poll().name} too, and its blocks are releasable", flush=True)


def move_blocks(folder: Path) -> list[Path]:
    """Run the prefill and decode processes to their end, and return the paths of their logs."""
    work: dict[Path, Callable[[Path, Connection], None]] = {folder / "p.db": _prefill, folder / "d.db": _decode}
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
        process.join(TIMEOUT_S)
    check(all(process.exitcode == 0 for process in processes), "its processes did not finish")
    return list(work)
