"""Real durable processes, for tests that kill one, trace its system calls or fill its disk. Run with a task's name."""

import json
import os
import random
import signal
import sys
import threading
import time
from itertools import count

from helpers import eventually
from lamp import Installed, lamp_machine

import kvratchet.runtime.core.live_driver  # noqa: F401  (imported once here, and not in each child)
from kvratchet.events import LogError
from kvratchet.runtime import Node

LAMP = lamp_machine()


def open_node(path):
    """Open a durable node whose log keeps so little that kills also interrupt snapshots and the dropping of records."""
    return Node("n", machines=[LAMP], log=path, log_gb=0.0001, durable=True)


def install_for_ever(node, prefix, acknowledgements):
    for number in count(1):
        node.submit(LAMP, key := f"{prefix}.{number}", Installed(number))
        os.write(acknowledgements, f"{key}\n".encode())


def run_until_killed(path, incarnation, known, pipe):
    """Report how many acknowledged keys the log has lost, and then submit new ones from three threads."""
    node = open_node(path)
    lost = [key for key in known if not (lamp := node.get(LAMP, key)) or lamp.data.watts != int(key.split(".")[-1])]
    os.write(pipe, f"lost {len(lost)}\n".encode())
    for thread in range(3):
        threading.Thread(target=install_for_ever, args=[node, f"{incarnation}.{thread}", pipe]).start()
    time.sleep(60)


def kills(path, times):
    """Kill a durable process again and again, and print how many of its acknowledged events were lost."""
    rng, known, lost, checks = random.Random(0), [], 0, 0
    for incarnation in range(int(times) + 1):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                run_until_killed(path, incarnation, known, writing)
            finally:
                os._exit(1)
        os.close(writing)
        with open(reading) as pipe:
            # Some are killed while they open the log. The others first acknowledge some events, however slow they are.
            first = [] if incarnation % 4 == 1 else [pipe.readline() for _ in range(rng.randint(2, 9))]
            time.sleep(rng.uniform(0, 0.03))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            for line in [*first, *pipe]:
                if line.startswith("lost "):
                    lost, checks = lost + int(line.split()[1]), checks + 1
                elif line:
                    known.append(line.strip())
    print(json.dumps({"acknowledged": len(known), "lost": lost, "checks": checks}))


def acknowledge(path):
    """Submit some events, and print a line after each, so that a trace of system calls shows the order."""
    with open_node(path) as node:
        for number in range(20):
            node.submit(LAMP, f"lamp-{number}-", Installed())
            os.write(1, f"acknowledged lamp-{number}-\n".encode())


def fill(folder):
    """Fill a small disk under a node, make room again, and print what was refused and what is missing."""

    def is_accepted(key):
        try:
            return node.submit(LAMP, key, Installed())
        except LogError as error:
            errors.append(str(error))

    errors, ballast = [], f"{folder}/ballast"
    with open(ballast, "wb") as file:
        file.write(bytes(2**20))
    with open_node(f"{folder}/n.db") as node:
        failed = next(number for number in count() if not is_accepted(str(number)))
        refused = not is_accepted("while-full") and node.get(LAMP, "while-full") is None
        os.remove(ballast)
        eventually(lambda: is_accepted("afterwards"))
    with open_node(f"{folder}/n.db") as node:
        missing = [key for key in (*map(str, range(failed + 1)), "afterwards") if not node.get(LAMP, key)]
    print(json.dumps({"stored": failed, "error": errors[0], "refused": refused, "missing": missing}))


if __name__ == "__main__":
    {"kills": kills, "acknowledge": acknowledge, "fill": fill}[sys.argv[1]](*sys.argv[2:])
