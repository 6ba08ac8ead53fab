"""A five-state machine, beside `transitions` and `eventsourcing`.

    python benchmarks/engine.py

Each contender creates 10,000 entities and then gives each four events, round by round. Ours runs through
`Node.submit` with deadlines and the SQLite log on, and its time includes closing the log.
"""

import gc
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

import transitions
from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

from kvratchet.events import Event
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.fsm import NEW, Machine, State, edge
from kvratchet.fsm.engine import Engine
from kvratchet.runtime import Node
from kvratchet.runtime.core.log_writer import LogWriter

ENTITIES, MANY, ROUNDS, SAVE_BATCH = 10_000, 1_000_000, 7, 512
STATES = ["opened", "met", "waiting", "moving", "done"]
Open, *MOVES = (type(name, (Event,), {}) for name in ["Open", "Meet", "Wait", "Move", "Finish"])

FIVE = Machine(
    "five",
    states=[*(State(s, rank=i, deadline=3600) for i, s in enumerate(STATES[:-1])), State("done", final=True)],
    edges=[edge(NEW, Open, "opened"), *(edge(STATES[i], m, STATES[i + 1]) for i, m in enumerate(MOVES))],
)


def ours(folder, entities=ENTITIES):
    with Node("bench", machines=[FIVE], log=folder / "ours.db") as node:
        start = time.perf_counter()
        for kind in (Open, *MOVES):
            for key in range(entities):
                node.submit(FIVE, str(key), kind())
    seconds = time.perf_counter() - start
    assert node.get(FIVE, str(entities - 1)).state == "done"
    return seconds


def our_engine_alone(folder):
    """The same steps and log without a node around them: no lock, and the log written on this thread."""
    engine, writer = Engine("bench#1", [FIVE]), LogWriter(SqliteLog(folder / "alone.db", "write"), "bench")
    start = time.perf_counter()
    for kind in (Open, *MOVES):
        for first in range(0, ENTITIES, SAVE_BATCH):
            for key in range(first, min(first + SAVE_BATCH, ENTITIES)):
                engine.submit(FIVE, str(key), kind(), start)
            writer.add([*engine.full_records.values()])
            writer.store()
            engine.records, engine.full_records = [], {}
    writer.log.close()
    assert engine.store(FIVE).outcomes() == {"done": ENTITIES} and writer.stored_seq == 5 * ENTITIES
    return time.perf_counter() - start


def shared_transitions_machine(_folder):
    class Model:
        pass

    moves = [[f"move{i}", STATES[i], STATES[i + 1]] for i in range(4)]
    machine = transitions.Machine(None, STATES, STATES[0], moves, auto_transitions=False)
    start = time.perf_counter()
    models = [Model() for _ in range(ENTITIES)]
    for model in models:
        machine.add_model(model)
    for trigger, _, _ in moves:
        for model in models:
            getattr(model, trigger)()
    seconds = time.perf_counter() - start
    assert models[-1].state == "done"
    return seconds


class Sourced(Aggregate):
    def __init__(self):
        self.state = STATES[0]

    @event("Moved")
    def move(self, state):
        self.state = state


def eventsourcing_on_sqlite(folder):
    app = Application(env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(folder / "es.db")})
    start = time.perf_counter()
    aggregates = [Sourced() for _ in range(ENTITIES)]
    for state in STATES:
        for first in range(0, ENTITIES, SAVE_BATCH):
            batch = aggregates[first : first + SAVE_BATCH]
            for aggregate in batch if state != STATES[0] else ():
                aggregate.move(state)
            app.save(*batch)
    seconds = time.perf_counter() - start
    assert app.repository.get(aggregates[-1].id).state == "done"
    app.close()
    return seconds


def bytes_per_entity(folder, entities=100_000):
    with Node("bench", machines=[FIVE], log=folder / "memory.db") as node:
        tracemalloc.start()
        for kind in (Open, MOVES[0]):
            for key in range(entities):
                node.submit(FIVE, str(key), kind())
        time.sleep(0.5)  # for the log to take what is on its way there
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return held / entities


def in_new_folder(run, *arguments):
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        return run(Path(folder), *arguments)


def main():
    contenders = [ours, shared_transitions_machine, eventsourcing_on_sqlite, our_engine_alone]
    rounds = [[in_new_folder(contender) for contender in contenders] for _ in range(ROUNDS)]
    for contender, seconds in zip(contenders, zip(*rounds, strict=True), strict=True):
        print(f"{contender.__name__:28} {median(seconds) / (5 * ENTITIES) * 1e6:7.1f} us an event")
    print(f"times faster than transitions    {median(r[1] / r[0] for r in rounds):6.1f}  (target: 10 or more)")
    print(f"times faster than eventsourcing  {median(r[2] / r[0] for r in rounds):6.1f}  (target: 20 or more)")
    alone = [f"{median(r[peer] / r[3] for r in rounds):.1f}" for peer in (1, 2)]
    print(f"the same two for the engine alone  {' and '.join(alone)}")
    print(f"bytes an entity                  {in_new_folder(bytes_per_entity):6.0f}  (target: under 500)")
    growth = in_new_folder(ours, MANY) / MANY / (median(r[0] for r in rounds) / ENTITIES)
    print(f"cost at 1,000,000 over 10,000    {growth:6.2f}  (target: 2 or less)")


if __name__ == "__main__":
    main()
