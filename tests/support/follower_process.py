"""A node that submits events and follows them into a SQLite table, until it is killed or has submitted its share.

python follower_process.py FOLDER SEED EVENTS
"""

import random
import sqlite3
import sys
import time
from pathlib import Path

from lamp import LAMP, Installed, Removed

from kvratchet.runtime import Node


def open_table(path):
    db = sqlite3.connect(path, check_same_thread=False)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
        "CREATE TABLE IF NOT EXISTS lamps (key PRIMARY KEY, state, watts, events, last_seq);"
    )
    return db


def add(db, record):
    """Count each record once. A repeat is recognized by its number, but a gap would spoil the sums."""
    watts = record.event.watts if isinstance(record.event, Installed) else 0
    with db:
        db.execute(
            "INSERT INTO lamps VALUES (?1, ?2, ?3, 1, ?4) ON CONFLICT DO UPDATE"
            " SET state = ?2, watts = watts + ?3, events = events + 1, last_seq = ?4 WHERE last_seq < ?4",
            (record.key, record.after, watts, record.seq),
        )


def main(folder, seed, events):
    rng, db = random.Random(seed), open_table(folder / "table.db")

    def slowly(record):
        add(db, record)
        time.sleep(0.001 * (record.seq % 2))

    with Node("n", listen=None, machines=[LAMP], log=folder / "n.db", log_gb=0.0001, durable=True) as node:
        follower = node.follow("lamps", slowly)
        print("ready", flush=True)
        for _ in range(events):
            node.submit(LAMP, str(rng.randrange(50)), rng.choice([Installed(rng.randrange(1, 99)), Removed()]))
        follower.wait(60)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
