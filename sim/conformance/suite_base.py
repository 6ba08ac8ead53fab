"""The conformance suite's settings, and the steps that its tests share."""

import mmap
from collections.abc import Callable, Mapping
from itertools import count
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime import Timeouts
from ...transports import Transport
from .environments import Environment, NodeProxy, ProcessEnvironment, SimEnvironment

Bytes = NDArray[np.uint8]

BLOCK_BYTES = 4096
SPARE_BLOCKS = 8
"""How many blocks at the start of a big pool are kept for small rooms."""

_NEVER_SUSPECT = Timeouts(suspect=3600, retire=3600, drain=0.5)
"""Timeouts so long that no test passes only because a peer was suspected."""
_TRIES = 5
_CHUNKS = 4


def shared_zeros(*shape: int) -> Bytes:
    """Return zeros in shared memory, so that the test sees them change even while their node is frozen."""
    return np.frombuffer(mmap.mmap(-1, prod(shape)), np.uint8).reshape(shape)


def shared_random(*shape: int) -> Bytes:
    """Return random bytes in shared memory, none of which is zero."""
    tensor = shared_zeros(*shape)
    tensor[...] = np.random.default_rng(shape).integers(1, 256, shape, np.uint8)
    return tensor


def shuffled(first: int, end: int) -> list[int]:
    """Return the numbers from `first` up to `end`, in a random but repeatable order."""
    return np.random.default_rng(end).permutation(np.arange(first, end)).tolist()


class FrozenTransfer(NamedTuple):
    """A sender `p` that is frozen partway through room "first" to `d`, with room "second" queued behind it."""

    p: NodeProxy
    d: NodeProxy
    source: Bytes
    target: Bytes
    blocks: dict[str, list[int]]
    """The blocks of each room. Each source block goes to the target block with the same number."""


class SuiteBase:
    """The settings of `TransportSuite`, and the steps that its tests share."""

    transport: str | Callable[[], Transport]
    """The transport to test: its name, or its class.

    For a class that takes arguments, define this as a method that returns an instance.
    """
    options: Mapping[str, Any] = MappingProxyType({})
    """Keyword arguments for each `Node`, such as `{"insecure": True}`."""
    big_bytes = 128 * 2**20
    """The size of a large write, 128 MiB by default.

    It must be more than the transport buffers, and take the transport some tens of milliseconds.
    """
    many_blocks = 50_000
    """The number of blocks in the test of one huge batch."""
    patience_s = 30.0
    """How many seconds any one step of a test may take."""
    settle_s = 0.5
    """How many seconds bytes that are in flight may take to land."""

    def setup_method(self) -> None:
        """Create the environment for one test. Called by pytest."""
        self._serials = count()
        self._env: Environment
        if self.transport == "sim":
            self._env = SimEnvironment(self.options, 10 * self.big_bytes, self.patience_s)
        else:
            self._env = ProcessEnvironment(self.transport, self.options, self.patience_s)

    def teardown_method(self) -> None:
        """Stop the test's nodes. Called by pytest."""
        self._env.close()

    def _start(self, role: str, kv: Any, timeouts: Timeouts = _NEVER_SUSPECT, **others: Any) -> NodeProxy:
        """Start a node with `kv` registered as its pool "kv". `others` are tensors that the test may register later."""
        node = self._env.start(f"{role}{next(self._serials)}", {"kv": kv} | others, timeouts, 0, 1)
        node.register()
        return node

    def _start_ranks(self, role: str, parts: list[Bytes], heads: int) -> list[NodeProxy]:
        """Start one rank for each of `parts`. Together they hold `heads` attention heads."""
        nodes = [
            self._env.start(role, {"kv": part}, _NEVER_SUSPECT, rank, len(parts)) for rank, part in enumerate(parts)
        ]
        for node in nodes:
            node.register(heads=heads)
        return nodes

    def _big_pools(self) -> tuple[Bytes, Bytes]:
        """Return a random source and a zeroed target, each of `big_bytes` plus the spare blocks."""
        blocks = SPARE_BLOCKS + self.big_bytes // BLOCK_BYTES
        return shared_random(blocks, BLOCK_BYTES), shared_zeros(blocks, BLOCK_BYTES)

    def _await_end(self, node: NodeProxy, id: str) -> str:
        """Wait until the room has ended on that node, and return its failure, or "" if it succeeded."""
        self._env.wait_for(
            f"room {id} to end on {node.name}", lambda: node.snapshot(id).status in ("SUCCESS", "FAILED")
        )
        return node.snapshot(id).failure

    def _await_success(self, node: NodeProxy, id: str) -> None:
        failure = self._await_end(node, id)
        assert not failure, f"room {id} failed on {node.name}: {failure}"

    def _await_release(self, node: NodeProxy, id: str) -> None:
        self._env.wait_for(f"room {id} to be releasable on {node.name}", lambda: node.snapshot(id).releasable)

    def _await_grant(self, p: NodeProxy, d: NodeProxy, id: str, blocks: list[int]) -> None:
        """Open both sides of a room, and wait until the sender knows the receiver's blocks."""
        p.open_sender(id, ["kv"])
        d.receive({id: {"kv": blocks}}, p.address)
        self._env.wait_for(f"{p.name} to learn the blocks", lambda: p.snapshot(id).status == "WAITING_FOR_INPUT")

    def _transfer(self, p: NodeProxy, d: NodeProxy, sources: list[int], targets: list[int]) -> None:
        """Send blocks from `p` to `d` in a new room, and wait for success."""
        id = f"room-{next(self._serials)}"
        p.send(id, {"kv": sources})
        d.receive({id: {"kv": targets}}, p.address)
        self._await_success(d, id)

    def _check_small_transfer(self, p: NodeProxy, d: NodeProxy, source: Bytes, target: Bytes) -> None:
        """Check that a small transfer from `p` to `d` delivers the right bytes. It overwrites target blocks 0 and 1."""
        target[:2] = 0
        self._transfer(p, d, [0, 1], [1, 0])
        assert np.array_equal(target[[1, 0]], source[:2]), f"{d.name} has wrong bytes from {p.name}"

    def _settle(self, target: Bytes) -> None:
        """Wait until no more blocks land in `target`."""
        before = -1
        while before != (before := np.count_nonzero(target[:, -1])):
            self._env.sleep(self.settle_s)

    def _freeze_mid_write(self, timeouts: Timeouts = _NEVER_SUSPECT, *, defer_cancels: bool = False) -> FrozenTransfer:
        """Start two large rooms between new nodes, and freeze the sender before either has landed in full.

        With `defer_cancels`, a sender whose transport fences keeps writing after an abort. A fence must hold without
        the writer's help.
        """
        source, target = self._big_pools()
        everything = shuffled(SPARE_BLOCKS, len(source))
        blocks = {"first": everything[::2], "second": everything[1::2]}
        for _ in range(_TRIES):
            p, d = self._start("p", source, timeouts), self._start("d", target, timeouts)
            self._check_small_transfer(p, d, source, target)
            if defer_cancels and d.fences:
                p.defer_cancels()
            for id, some in blocks.items():
                for index, chunk in enumerate(np.array_split(some, _CHUNKS), 1):
                    p.send(id, {"kv": chunk.tolist()}, last=index == _CHUNKS)
            d.receive({id: {"kv": some} for id, some in blocks.items()}, p.address)
            self._env.wait_for("the first bytes to land", target[SPARE_BLOCKS::16, 0].any, poll_fast=True)
            self._env.freeze(p)
            self._settle(target)
            if not any(target[some, -1].all() for some in blocks.values()):
                return FrozenTransfer(p, d, source, target, blocks)
            self._env.kill(p)
            self._env.kill(d)
            target[:] = 0
        raise AssertionError(f"{_TRIES} times, a room had landed before its sender could be frozen: raise big_bytes")
