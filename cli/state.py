"""`kvratchet state`: shows each node's entities, as of any record."""

import math
from argparse import Namespace

from ..analysis.entity_status import EntityStatus, StreamState, current_time, read_stream_state
from ..analysis.wording import wait_text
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
                print(printable(f"  {e.machine} {e.key} has been {e.state} for {now - e.since:,.3f} s{_why(e)}"))
                if any(machine.name == e.machine for machine in machines) and e.data.__struct_fields__:
                    print(printable(f"    data: {e.data!r}"))
    return report_damage(state.damage for _, state, _ in states)


def _why(entity: EntityStatus) -> str:
    """Return the end of an entity's line: its failure, or what it waits for if the log says."""
    if entity.failure:
        return f": {entity.failure}"
    return wait_text(entity.machine, entity.state, entity.node, entity.waits_for) if entity.waits_for else ""
