"""`kvratchet doctor`: moves blocks with each transport, and says why those that fail cannot work here."""

from argparse import Namespace
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from ..events.text import printable
from ..runtime import Deadlines, Node, QuarantineError
from ..transports import Transport, UnavailableError
from ..transports.plugin import installed_transports, load_transport
from .output import UsageError, print_json

_BLOCKS, _BLOCK_BYTES = 4, 4096
_DEADLINES = Deadlines(meet=20, queued=20, progress=20)


def run(arguments: Namespace) -> int:
    installed = installed_transports()
    if unknown := [name for name in arguments.transports if name not in installed]:
        raise UsageError(f"no transport named {unknown[0]!r} is installed; there is {', '.join(installed)}")
    findings = {name: _try_transport(name, arguments.insecure) for name in arguments.transports or installed}
    if arguments.json:
        print_json({"transports": {name: {"works": works, "detail": text} for name, (works, text) in findings.items()}})
    else:
        for name, (works, text) in findings.items():
            verdict = f"works{f', on {text}' * (text != name)}" if works else f"does not work: {text}"
            print(printable(f"{name:{max(map(len, findings))}}  {verdict}"))
    return 1 if arguments.transports and not all(works for works, _ in findings.values()) else 0


def _try_transport(name: str, insecure: bool) -> tuple[bool, str]:
    """Return whether the transport works, with its description of itself or the reason why it does not."""
    try:
        return True, _move_blocks(name, insecure)
    except UnavailableError as error:
        return False, str(error).replace("insecure=True to the node", "--insecure here, and insecure=True to a node")
    except Exception as error:  # A third-party plugin may raise any exception.
        return False, f"{type(error).__name__}: {error}"


@contextmanager
def _node(transport: Transport, insecure: bool) -> Generator[Node]:
    node = Node("doctor", transport=transport, insecure=insecure)
    try:
        yield node
    finally:
        with suppress(QuarantineError):  # This error would hide why the write failed.
            node.close(timeout=0)


def _move_blocks(name: str, insecure: bool) -> str:
    """Move blocks between two nodes in this process and check them. Return the transport's description of itself."""
    source = np.random.default_rng().integers(1, 256, (_BLOCKS, _BLOCK_BYTES), np.uint8)
    target, transports = np.zeros_like(source), [load_transport(name) for _ in range(2)]
    with ExitStack() as stack:
        here, there = (stack.enter_context(_node(transport, insecure)) for transport in transports)
        sender = here.sender(1, here.register("kv", source), deadlines=_DEADLINES)
        sender.send(range(_BLOCKS))
        pool, backward = there.register("kv", target), range(_BLOCKS)[::-1]
        there.receiver(1, pool, backward, source=here.peer, deadlines=_DEADLINES).wait()
        if not np.array_equal(target[::-1], source):
            raise RuntimeError("it reported success, but the bytes that arrived are wrong")
        return str(transports[0])
