"""Writes the logs that stand for a format. Run it once for each new format, and never for an old one.

python tests/logs/write.py
"""

import gzip
import json
import logging
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

from kvratchet.analysis.replay import replay
from kvratchet.events.log.sqlite_log import FORMAT_VERSION, SqliteLog
from kvratchet.fsm import Upgrade
from kvratchet.runtime import Node
from kvratchet.sim.fuzz import runner
from kvratchet.sim.fuzz.cases import case_of

sys.path.append(str(Path(__file__).parents[1] / "support"))
from lamp import LAMP, Installed, Removed
from orders import Noted, Placed, order_machine
from stored_shapes import stored_shapes

FOLDER = Path(__file__).parent / f"format-{FORMAT_VERSION}"
SEEDS = range(0, 600, 3)


def covering_seeds():
    """Few fuzz cases that together apply every event that any of them does."""
    # A case that lowers the limit on tombstones would not replay under the usual one.
    seeds = [seed for seed in SEEDS if case_of(seed).room_tombstones is None]
    events = {seed: {(edge[0], edge[2]) for edge in runner.run_case(case_of(seed)).edges} for seed in seeds}
    left = set().union(*events.values())
    while left:
        yield (seed := max(events, key=lambda seed: len(events[seed] & left)))
        left -= events[seed]


def write_case(seed, path):
    def copy(simulation, *_):
        simulation.store_logs()
        with closing(SqliteLog(path, "write")) as log:
            for name in simulation.nodes:
                if batches := list((disk := simulation.disks.of(name)).batches(name)):
                    log.append(batches)
                for seq in disk.snapshots(name)[-2:]:
                    log.add_snapshot(name, seq, disk.snapshot(name, seq), 0)
        return set()

    with mock.patch.object(runner, "check_logs", copy):
        runner.run_case(case_of(seed))


def write_lamps(path):
    """Its early records are dropped, so it opens only through its snapshot."""
    with Node("n", machines=[LAMP], log=path, log_gb=0.0001, durable=True) as node:
        node.submit(LAMP, "first", Installed(7))
        node.submit(LAMP, "gone", Installed())
        for _ in range(1000):
            node.submit(LAMP, "gone", Removed())


def write_orders(path):
    """It has an upgrade, a follower, and data that is stored as changes after its last snapshot."""
    machine = order_machine(upgrades=[Upgrade()])
    with Node("shop", machines=[machine], log=path) as node:
        node.submit(machine, "large", Placed())
        (follower := node.follow("totals", lambda _: None)).wait()
        follower.close()
        for number in range(30):
            node.submit(machine, "large", Noted(f"{number:100}"))


def main():
    logging.disable()
    FOLDER.mkdir()
    expected = {}
    with tempfile.TemporaryDirectory() as folder:
        write_lamps(Path(folder, "lamps.db"))
        write_orders(Path(folder, "orders.db"))
        for seed in covering_seeds():
            write_case(seed, Path(folder, f"case-{seed}.db"))
        for path in sorted(Path(folder).glob("*.db")):
            (FOLDER / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
            result = replay([path], [LAMP])
            expected[path.name] = {"records": result.records, "outcomes": result.outcomes}
    for name, rows in (("expected", expected), ("shapes", stored_shapes())):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        (FOLDER / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
