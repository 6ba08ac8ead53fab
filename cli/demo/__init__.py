"""`kvratchet demo`: runs real processes, kills one, shows and replays their logs, and then runs a simulation.

- `rooms.py`: two processes move blocks.
- `serving.py`: a coordinator retries the requests of a killed worker.
- `checking.py`: the timeout and the check that both use.

It may import the rest of `cli/` and every layer below.
"""

import tempfile
from argparse import Namespace
from pathlib import Path

from ...analysis.replay import replay
from ...analysis.story import build_story
from ...sim.planning import simulate
from ...sim.planning.scenario import Scenario
from ...sim.traces.generator import generate_conversations
from ..logs import open_logs
from ..replay import print_replay
from ..sim import print_summary
from .rooms import move_blocks
from .serving import serve_through_a_kill


def run(arguments: Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        print("1. A prefill and a decode process move KV blocks over TCP\n", flush=True)
        logs = move_blocks(Path(folder))
        print("\n2. The aborted room, from both logs (kvratchet story)\n")
        with open_logs(map(str, logs)) as stores:
            print(build_story("doomed", stores))
        print("\n3. A coordinator, two prefill processes and a decode process serve requests, and one is killed\n")
        logs.append(serve_through_a_kill(Path(folder)))
        print("\n4. The logs, replayed through the machines (kvratchet replay)\n")
        print_replay(replayed := replay(logs))
    print("\n5. Generated chat traffic on a simulated cluster, with default timings (kvratchet sim)\n")
    print_summary(simulated := simulate(generate_conversations(seed=0), Scenario()))
    return 1 if replayed.mismatches or simulated["violations"] else 0
