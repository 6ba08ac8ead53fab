from argparse import Namespace

from ..analysis.replay import Replay, replay
from .logs import files_in, logs_and_machines
from .output import UsageError, complain, counts, print_json

_SHOWN_MISMATCHES = 10


def run(arguments: Namespace) -> int:
    paths, machines = logs_and_machines(arguments.logs)
    try:
        result = replay([file for path in paths for file in files_in(path)], machines)
    except ValueError as error:
        raise UsageError(str(error)) from None
    for mismatch in result.mismatches[:_SHOWN_MISMATCHES]:
        complain(mismatch)
    for machine, count in result.unchecked.items():
        complain(f"{count:,} records of machine {machine} were not checked: add its module:name to the arguments")
    if result.skipped:
        complain(f"{result.skipped:,} records lie before the oldest snapshot, where the replay began")
    if arguments.json:
        print_json(
            {
                "records": result.records,
                "skipped": result.skipped,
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
