"""Reads WEKA's traces of coding agents, which have one JSON object for each session."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from ..inputs import File, InputError
from .trace import MAX_THINK_S, MAX_TOKENS, Arrival, Trace

_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class _Entry(Struct):
    """A request, or a sub-agent with its own requests."""

    t: Annotated[float, Meta(ge=0, le=1e12)]
    prompt: _Tokens | None = field(name="in", default=None)
    out: _Tokens | None = None
    hash_ids: list[int] = []
    think_time: Annotated[float, Meta(le=MAX_THINK_S)] | None = None
    requests: "list[_Entry] | None" = None


class _Session(Struct):
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
    requests: list[_Entry]


def is_agent_session(row: dict[str, Any]) -> bool:
    return {"block_size", "requests"} <= row.keys()


def trace_of_agent_sessions(objects: Iterable[tuple[File, dict[str, Any]]]) -> Trace:
    """Return the requests of the sessions, each given with its file. They all begin at time 0.

    A request's position among all of them counts as its line.
    """
    agents, sizes = count(1), list[int]()

    def turns(entries: list[_Entry], start_s: float, scope: int) -> Iterator[Arrival]:
        agent = next(agents)
        for entry in entries:
            if entry.requests is not None:
                yield from turns(entry.requests, start_s + entry.t, scope)
                continue
            if entry.prompt is None or entry.out is None:
                raise ValueError(f"the request at t = {entry.t:g} lacks `in` or `out`")
            # An id means nothing outside its session. Hashes are chained, so it is enough to change the first.
            hashes = [hash((scope, first)) for first in entry.hash_ids[:1]] + entry.hash_ids[1:]
            think_s = math.nan if entry.think_time is None else max(0, entry.think_time)
            yield Arrival(start_s + entry.t, entry.prompt, entry.out, hashes, turn=agent, after=agent, think_s=think_s)

    def arrivals() -> Iterator[Arrival]:
        for scope, (path, row) in enumerate(objects):
            try:
                session = msgspec.convert(row, _Session, strict=False)
                if sizes and session.block_size != sizes[0]:
                    raise ValueError(f"its block_size is {session.block_size}, and an earlier session's {sizes[0]}")
                sizes.append(session.block_size)
                yield from list(turns(session.requests, 0, scope))
            except (ValueError, RecursionError) as error:
                raise InputError(path, None, f"not an agent's session: {error}") from None

    return replace(Trace.of(arrivals(), 0), format="weka", block_tokens=min(sizes, default=1))
