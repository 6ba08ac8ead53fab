"""The environments in which the suite's nodes run: one process for each node, or one simulated world."""

import multiprocessing
import os
import signal
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from msgspec.msgpack import decode, encode

from ...events.peers import rank_name
from ...runtime import Node, Timeouts
from ...transports import Transport
from ..faults import Crash, Pause
from ..world import World
from .node_harness import NodeHarness, RoomSnapshot

_POLL_S = 0.0005


class NodeProxy:
    """A test's handle on one node. Calls to other methods are forwarded to the node's `NodeHarness`."""

    def __init__(self, name: str, call: Callable[..., Any]) -> None:
        self.name = name
        self._call = call
        self.address, self.peer, self.fences = call("identify")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def snapshot(self, id: str) -> RoomSnapshot:
        return RoomSnapshot(*self._call("snapshot", id))


class Environment(ABC):
    """Starts, freezes and kills the nodes of one test, and provides its clock."""

    def __init__(self, timeout_s: float, now: Callable[[], float], sleep: Callable[[float], object]) -> None:
        self.now = now
        self.sleep = sleep
        self._timeout_s = timeout_s

    @abstractmethod
    def start(self, name: str, tensors: Mapping[str, Any], timeouts: Timeouts, rank: int, ranks: int) -> NodeProxy:
        """Start one rank of a node, which can register `tensors` by name. Rank 0 must start first."""

    @abstractmethod
    def freeze(self, node: NodeProxy) -> None:
        """Stop the node's process until `thaw`."""

    @abstractmethod
    def thaw(self, node: NodeProxy) -> None: ...

    @abstractmethod
    def kill(self, node: NodeProxy) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def wait_for(self, what: str, condition: Callable[[], object], *, poll_fast: bool = False) -> None:
        """Poll until the condition holds, or raise `AssertionError` after the time limit.

        The interval between polls grows with the wait, unless `poll_fast` is set.
        """
        start = self.now()
        while not condition():
            waited_s = self.now() - start
            if waited_s > self._timeout_s:
                raise AssertionError(f"waited {self._timeout_s:g} s for {what}")
            self.sleep(_POLL_S if poll_fast else _POLL_S + waited_s / 10)


class ProcessEnvironment(Environment):
    """Runs each node in a forked process.

    Because of the fork, a node shares the test's tensors, and its transport need not be importable.
    """

    def __init__(self, transport: str | Callable[[], Transport], options: Mapping[str, Any], timeout_s: float) -> None:
        super().__init__(timeout_s, time.monotonic, time.sleep)
        self._transport = transport
        self._options = options
        self._processes: dict[str, BaseProcess] = {}
        self._pipes: list[Connection] = []
        self._leaders: dict[str, str] = {}

    def start(self, name: str, tensors: Mapping[str, Any], timeouts: Timeouts, rank: int, ranks: int) -> NodeProxy:
        def make_harness() -> NodeHarness:
            transport = self._transport if isinstance(self._transport, str) else self._transport()
            place: dict[str, Any] = {"rank": rank, "world_size": ranks, "leader": self._leaders.get(name)}
            return NodeHarness(Node(name, transport=transport, timeouts=timeouts, **place, **self._options), tensors)

        context, full_name = multiprocessing.get_context("fork"), rank_name(name, rank, ranks)
        ours, theirs = context.Pipe()
        self._pipes.append(ours)
        self._processes[full_name] = context.Process(target=self._serve, args=[theirs, make_harness], daemon=True)
        with theirs:
            self._processes[full_name].start()
        node = NodeProxy(full_name, partial(self._call, full_name, ours))
        self._leaders.setdefault(name, node.address)
        return node

    def freeze(self, node: NodeProxy) -> None:
        os.kill(pid := self._pid(node), signal.SIGSTOP)
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self, node: NodeProxy) -> None:
        os.kill(self._pid(node), signal.SIGCONT)

    def kill(self, node: NodeProxy) -> None:
        self._end(node.name)

    def close(self) -> None:
        for name in list(self._processes):
            self._end(name)
        for pipe in self._pipes:
            pipe.close()

    def _pid(self, node: NodeProxy) -> int:
        pid = self._processes[node.name].pid
        assert pid is not None
        return pid

    def _end(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.join()

    def _call(self, name: str, pipe: Connection, method: str, *arguments: object, **options: object) -> Any:
        """Call a method in a node's process. Raises `AssertionError` if it blocks or raises, or the process dies."""
        try:
            pipe.send_bytes(encode((method, arguments, options)))
            if not pipe.poll(self._timeout_s):
                raise AssertionError(f"{name}'s {method} has blocked for {self._timeout_s:g} s")
            result, error = decode(pipe.recv_bytes())
        except (EOFError, OSError):
            raise AssertionError(f"{name}'s process has died in {method}") from None
        if error:
            raise AssertionError(f"{name} raised in {method}:\n{error}")
        return result

    def _serve(self, pipe: Connection, make_harness: Callable[[], NodeHarness]) -> None:
        """Answer the test's calls until its end of the pipe closes. This runs in the node's process."""
        for inherited in self._pipes:  # Otherwise the pipe would stay open if the test died.
            inherited.close()
        harness = None
        with suppress(EOFError, OSError):
            while True:
                method, arguments, options = decode(pipe.recv_bytes())
                try:
                    harness = harness or make_harness()
                    answer = getattr(harness, method)(*arguments, **options), None
                except Exception:
                    answer = None, traceback.format_exc()
                pipe.send_bytes(encode(answer))
        os._exit(0)


class SimEnvironment(Environment):
    """Runs all nodes in one simulated world."""

    def __init__(self, options: Mapping[str, Any], bytes_per_s: float, timeout_s: float) -> None:
        self._world = World(bytes_per_s=bytes_per_s, **options).__enter__()
        super().__init__(timeout_s, self._world.now, self._world.run)

    def start(self, name: str, tensors: Mapping[str, Any], timeouts: Timeouts, rank: int, ranks: int) -> NodeProxy:
        if rank == 0:
            self._world.node(name, timeouts=timeouts, world_size=ranks)
        name = rank_name(name, rank, ranks)
        harness = NodeHarness(self._world.node(name), tensors)

        def call(method: str, *arguments: object, **options: object) -> Any:
            return getattr(harness, method)(*arguments, **options)

        return NodeProxy(name, call)

    def freeze(self, node: NodeProxy) -> None:
        self._world.inject(Pause(nodes=(node.name,)))

    def thaw(self, node: NodeProxy) -> None:
        self._world.heal()

    def kill(self, node: NodeProxy) -> None:
        self._world.inject(Crash(nodes=(node.name,)))

    def close(self) -> None:
        """Close the world, which checks its own invariants too."""
        self._world.__exit__(None, None, None)
