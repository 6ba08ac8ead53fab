"""The transfers of `kvratchet doctor`. Each check returns its findings, or raises the reason why it failed."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from statistics import median
from typing import Any

from ...runtime import Deadlines, Node, Pool, QuarantineError
from ...transports import Transport
from ...transports.traffic import carried_bytes
from .blocks import Blocks

_ROUNDS = 4
"""The first also connects, so it is not timed."""
_IN_PROCESS_DEADLINES = Deadlines(meet=20, queued=20, progress=20)
_DEADLINES = Deadlines(meet=600, queued=600, progress=60)
_CARRIER_SHARE = 1 / 20
"""A card counts as used if it carried this share of the bytes. A transport may spread them over sixteen."""


def check_in_process(make_transport: Callable[[], Transport], arguments: Namespace) -> dict[str, Any]:
    """Move a few blocks between two nodes in this process, and check them."""
    source, target = (Blocks(4, 4096, arguments.gpu) for _ in range(2))
    source.fill()
    transports, (sources, targets) = [make_transport(), make_transport()], source.shuffled(0)
    with ExitStack() as stack:
        here, there = (stack.enter_context(_node(each, insecure=arguments.insecure)) for each in transports)
        here.sender(1, here.register("kv", source.tensor), deadlines=_IN_PROCESS_DEADLINES).send(sources)
        pool = there.register("kv", target.tensor)
        there.receiver(1, pool, targets, source=here.peer, deadlines=_IN_PROCESS_DEADLINES).wait()
        if target.count_wrong(sources, targets):
            raise RuntimeError("it reported success, but the bytes that arrived are wrong")
        return {"detail": str(transports[0])}


def check_between_hosts(make_transport: Callable[[], Transport], arguments: Namespace) -> dict[str, Any]:
    """Receive scattered blocks from `--source` and check them. Without it, send them to the host that asks."""
    blocks = Blocks(arguments.mib * 1024 // arguments.block_kib, arguments.block_kib * 1024, arguments.gpu)
    transport, options = make_transport(), {key: vars(arguments)[key] for key in ("listen", "advertise", "insecure")}
    with _node(transport, **options) as node:
        pool = node.register("kv", blocks.tensor)
        if arguments.source:
            before = carried_bytes()
            gib_per_s = blocks.bytes / 2**30 / _receive(node, pool, blocks, arguments.source)
        else:
            before, gib_per_s = _send(node, pool, blocks), None
        checked = _ROUNDS * blocks.bytes
        carried = {name: count - before.get(name, count) for name, count in carried_bytes().items()}
        return {
            "detail": str(transport),
            "memory": "host" if arguments.gpu is None else "GPU",
            "carried_by": [name for name, count in carried.items() if count >= _CARRIER_SHARE * checked],
            "checked_bytes": checked,
            "gib_per_s": gib_per_s,
        }


def _send(node: Node, pool: Pool, blocks: Blocks) -> dict[str, int]:
    """Send every round. Return `carried_bytes` as it was after the first."""
    blocks.fill()
    # The extra room succeeds only if the other host has found every byte right.
    rooms = [node.sender(turn, pool, request=_label(blocks), deadlines=_DEADLINES) for turn in range(_ROUNDS + 1)]
    for turn, room in enumerate(rooms):
        room.send(blocks.shuffled(turn)[0] if turn < _ROUNDS else [0])
    print(f"Waiting for the other host. Give it its own --listen, and --source {node.address}", file=sys.stderr)
    rooms[0].wait()
    before = carried_bytes()  # The wait may have been long, with other traffic in it.
    for room in rooms:
        room.wait()
    return before


def _receive(node: Node, pool: Pool, blocks: Blocks, source: str) -> float:
    """Receive and check every round. Return the median of the seconds from opening a room to its success."""
    options: dict[str, Any] = {"source": source, "request": _label(blocks), "deadlines": _DEADLINES}
    seconds: list[float] = []
    print(f"Waiting for the other host at {source}", file=sys.stderr)
    for turn in range(_ROUNDS):
        sources, targets = blocks.shuffled(turn)
        blocks.clear()
        start = time.perf_counter()
        node.receiver(turn, pool, targets, **options).wait()
        seconds.append(time.perf_counter() - start)
        if wrong := blocks.count_wrong(sources, targets):
            why = f"it reported success, but {wrong:,} of {blocks.count:,} blocks arrived wrong"
            node.receiver(turn + 1, pool, **options).abort(why)
            raise RuntimeError(why)
    node.receiver(_ROUNDS, pool, [0], **options).wait()
    return median(seconds[1:])


def _label(blocks: Blocks) -> str:
    """Return the label of the rooms, so that hosts with different sizes fail with an error that shows both."""
    return f"--mib {-(-blocks.bytes // 2**20)} --block-kib {blocks.bytes // blocks.count // 1024}"


@contextmanager
def _node(transport: Transport, **options: Any) -> Generator[Node]:
    node = Node("doctor", transport=transport, **options)
    try:
        yield node
    finally:
        with suppress(QuarantineError):  # This error would hide why the write failed.
            node.close(timeout=1)
