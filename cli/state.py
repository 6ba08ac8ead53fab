import math
from argparse import Namespace

from ..analysis.entity_status import StreamState, present_time, state_of
from ..events.text import printable
from .logs import as_json, logs_and_machines, opened, status_after, streams_of
from .output import UsageError, print_json


def run(arguments: Namespace) -> int:
    paths, machines = logs_and_machines(arguments.logs)
    states: list[tuple[str, StreamState]] = []
    present: list[float] = []
    with opened(paths) as stores:
        streams = streams_of(stores, arguments.node)
        if arguments.at and len(streams) > 1:
            raise UsageError(f"each node numbers its own records, so give one with --node: {streams[0][1]}, ...")
        for store, stream in streams:
            if (arguments.at or 0) > (end := store.end(stream)):
                raise UsageError(f"{store.name}: {stream} ends at record {end}")
            try:
                state = state_of(store, stream, machines, arguments.at or math.inf, ended_too=arguments.all)
            except ValueError as error:
                raise UsageError(str(error)) from None
            states.append((stream, state))
            present.append(state.time if arguments.at else present_time(store, stream, state.time))
    if arguments.json:
        nodes = [
            {"node": node, "seq": s.seq, "time": s.time, "entities": list(map(as_json, s.entities))}
            for node, s in states
        ]
        print_json({"nodes": nodes})
    else:
        for (node, state), now in zip(states, present, strict=True):
            print(f"{node}, after record {state.seq}:{'' if state.entities else ' nothing is unfinished'}")
            for e in state.entities:
                why = f": {e.failure}" if e.failure else f", and waits for {e.waits_for}" if e.waits_for else ""
                print(printable(f"  {e.machine} {e.key} has been {e.state} for {now - e.since:,.3f} s{why}"))
    return status_after(state.damage for _, state in states)
