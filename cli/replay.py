import os
from argparse import Namespace

from ..sim.replay import Replay, replay
from .naming import find_machine
from .output import UsageError, complain, counts, print_json

_SHOWN_MISMATCHES = 10


def run(arguments: Namespace) -> int:
    names: list[str] = arguments.logs
    machines = [name for name in names if ":" in name and not os.path.exists(name)]
    paths = [name for name in names if name not in machines]
    if not paths:
        raise UsageError(f"no such file: {names[0]}")
    try:
        result = replay(paths, map(find_machine, machines))
    except ValueError as error:
        raise UsageError(str(error)) from None
    for mismatch in result.mismatches[:_SHOWN_MISMATCHES]:
        complain(mismatch)
    for machine, count in result.unchecked.items():
        complain(f"{count:,} records of machine {machine} were not checked: add its module:name to the arguments")
    if arguments.json:
        print_json(
            {
                "records": result.records,
                "mismatches": len(result.mismatches),
                "unchecked": result.unchecked.total(),
                "digest": result.digest,
                "outcomes": result.outcomes,
            }
        )
    else:
        print_replay(result)
    return 1 if result.mismatches else 0


def print_replay(result: Replay) -> None:
    print(f"{result.records:,} records, {len(result.mismatches):,} mismatches")
    for machine, states in result.outcomes.items():
        print(f"  {machine:13} {counts(states)}")
    print(f"digest {result.digest}")
