"""`kvratchet state`: shows each node's entities, as of any record."""

import math
from argparse import Namespace

from ..analysis.entity_status import StreamState, current_time, read_stream_state
from ..events.text import printable
from .logs import as_json, open_logs, report_damage, select_streams, split_logs_and_machines
from .output import UsageError, print_json


def run(arguments: Namespace) -> int:
    paths, machines = split_logs_and_machines(arguments.logs)
    states: list[tuple[str, StreamState, float]] = []
    with open_logs(paths) as stores:
        streams = select_streams(stores, arguments.node)
        if arguments.at and len(streams) > 1:
            raise UsageError(f"each node numbers its own records, so give one with --node: {streams[0][1]}, ...")
        for store, stream in streams:
            if (arguments.at or 0) > (end := store.end(stream)):
                raise UsageError(f"{store.name}: {stream} ends at record {end}")
            try:
                state = read_stream_state(
                    store, stream, machines, arguments.at or math.inf, include_ended=arguments.all
                )
            except ValueError as error:
                raise UsageError(str(error)) from None
            states.append((stream, state, state.time if arguments.at else current_time(store, stream, state.time)))
    if arguments.json:
        nodes = [
            {"node": node, "seq": s.seq, "time": s.time, "entities": list(map(as_json, s.entities))}
            for node, s, _ in states
        ]
        print_json({"nodes": nodes})
    else:
        for node, state, now in states:
            print(f"{node}, after record {state.seq}:{'' if state.entities else ' nothing is unfinished'}")
            for e in state.entities:
                why = f": {e.failure}" if e.failure else f", and waits for {e.waits_for}" if e.waits_for else ""
                print(printable(f"  {e.machine} {e.key} has been {e.state} for {now - e.since:,.3f} s{why}"))
    return report_damage(state.damage for _, state, _ in states)
