"""The suite's settings, and the steps that its tests share."""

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
from .stages import LiveStage, Side, SimStage, Stage

Bytes = NDArray[np.uint8]

BLOCK_BYTES = 4096
SPARE = 8
"""The first blocks of a big pool, which its big rooms leave to small ones."""

_TRUSTING = Timeouts(suspect=3600, retire=3600, drain=0.5)
"""So that nothing passes only because a peer was suspected."""
_TRIES = 5
_CHUNKS = 4


def blank(*shape: int) -> Bytes:
    """Zeros, which the test sees change even while the node that has them is frozen."""
    return np.frombuffer(mmap.mmap(-1, prod(shape)), np.uint8).reshape(shape)


def filled(*shape: int) -> Bytes:
    """Random, and nowhere zero."""
    tensor = blank(*shape)
    tensor[...] = np.random.default_rng(shape).integers(1, 256, shape, np.uint8)
    return tensor


def shuffled(first: int, end: int) -> list[int]:
    return np.random.default_rng(end).permutation(np.arange(first, end)).tolist()


class Scene(NamedTuple):
    """P is frozen in the middle of room "first" to D, with room "second" behind it."""

    p: Side
    d: Side
    source: Bytes
    target: Bytes
    blocks: dict[str, list[int]]
    """By room. Each goes to its own number."""


class Rig:
    transport: str | Callable[[], Transport]
    """A name, or a class. For one with arguments, define this as a method."""
    options: Mapping[str, Any] = MappingProxyType({})
    """For each `Node`."""
    big_bytes = 128 * 2**20
    """More than the transport buffers, and enough to take it some tens of milliseconds."""
    many_blocks = 50_000
    patience_s = 30.0
    settle_s = 0.5
    """How long bytes that are under way may take to land."""

    def setup_method(self) -> None:
        self._serials = count()
        self._stage: Stage
        if self.transport == "sim":
            self._stage = SimStage(self.options, 10 * self.big_bytes, self.patience_s)
        else:
            self._stage = LiveStage(self.transport, self.options, self.patience_s)

    def teardown_method(self) -> None:
        self._stage.close()

    def _start(self, role: str, kv: Any, timeouts: Timeouts = _TRUSTING, **others: Any) -> Side:
        side = self._stage.start(f"{role}{next(self._serials)}", {"kv": kv} | others, timeouts, 0, 1)
        side.register()
        return side

    def _start_ranks(self, role: str, parts: list[Bytes], heads: int) -> list[Side]:
        sides = [self._stage.start(role, {"kv": part}, _TRUSTING, rank, len(parts)) for rank, part in enumerate(parts)]
        for side in sides:
            side.register(heads=heads)
        return sides

    def _big_pools(self) -> tuple[Bytes, Bytes]:
        blocks = SPARE + self.big_bytes // BLOCK_BYTES
        return filled(blocks, BLOCK_BYTES), blank(blocks, BLOCK_BYTES)

    def _await_end(self, side: Side, id: str) -> str:
        """Returns its failure, if any."""
        self._stage.wait_for(f"room {id} to end on {side.name}", lambda: side.look(id).status in ("SUCCESS", "FAILED"))
        return side.look(id).failure

    def _await_success(self, side: Side, id: str) -> None:
        failure = self._await_end(side, id)
        assert not failure, f"room {id} failed on {side.name}: {failure}"

    def _await_release(self, side: Side, id: str) -> None:
        self._stage.wait_for(f"room {id} to be releasable on {side.name}", lambda: side.look(id).releasable)

    def _await_grant(self, p: Side, d: Side, id: str, blocks: list[int]) -> None:
        p.offer(id, ["kv"])
        d.receive({id: {"kv": blocks}}, p.address)
        self._stage.wait_for(f"{p.name} to learn the blocks", lambda: p.look(id).status == "WAITING_FOR_INPUT")

    def _move(self, p: Side, d: Side, sources: list[int], targets: list[int]) -> None:
        id = f"room-{next(self._serials)}"
        p.send(id, {"kv": sources})
        d.receive({id: {"kv": targets}}, p.address)
        self._await_success(d, id)

    def _check_serves(self, p: Side, d: Side, source: Bytes, target: Bytes) -> None:
        target[:2] = 0
        self._move(p, d, [0, 1], [1, 0])
        assert np.array_equal(target[[1, 0]], source[:2]), f"{d.name} has wrong bytes from {p.name}"

    def _settle(self, target: Bytes) -> None:
        """Until nothing more lands."""
        before = -1
        while before != (before := np.count_nonzero(target[:, -1])):
            self._stage.sleep(self.settle_s)

    def _freeze_mid_write(self, timeouts: Timeouts = _TRUSTING, *, stubborn: bool = False) -> Scene:
        """A fence needs no help from the writer, so a `stubborn` one goes on with its writes."""
        source, target = self._big_pools()
        everything = shuffled(SPARE, len(source))
        blocks = {"first": everything[::2], "second": everything[1::2]}
        for _ in range(_TRIES):
            p, d = self._start("p", source, timeouts), self._start("d", target, timeouts)
            self._check_serves(p, d, source, target)
            if stubborn and d.fences:
                p.ignore_cancels()
            for id, some in blocks.items():
                for index, chunk in enumerate(np.array_split(some, _CHUNKS), 1):
                    p.send(id, {"kv": chunk.tolist()}, last=index == _CHUNKS)
            d.receive({id: {"kv": some} for id, some in blocks.items()}, p.address)
            self._stage.wait_for("the first bytes to land", target[SPARE::16, 0].any, keenly=True)
            self._stage.freeze(p)
            self._settle(target)
            if not any(target[some, -1].all() for some in blocks.values()):
                return Scene(p, d, source, target, blocks)
            self._stage.kill(p)
            self._stage.kill(d)
            target[:] = 0
        raise AssertionError(f"{_TRIES} times, a room had landed before its sender could be frozen: raise big_bytes")
