"""`kvratchet replay`: rebuilds state from logs, checking each record against its machine."""

from argparse import Namespace

from ..analysis.replay import Replay, replay
from .logs import log_files_in, split_logs_and_machines
from .output import UsageError, counts_text, print_error, print_json

_SHOWN_MISMATCHES = 10


def run(arguments: Namespace) -> int:
    paths, machines = split_logs_and_machines(arguments.logs)
    try:
        result = replay([file for path in paths for file in log_files_in(path)], machines)
    except ValueError as error:
        raise UsageError(str(error)) from None
    for mismatch in result.mismatches[:_SHOWN_MISMATCHES]:
        print_error(mismatch)
    for machine, count in result.unchecked.items():
        print_error(f"{count:,} records of machine {machine} were not checked: add its module:name to the arguments")
    if result.skipped:
        print_error(f"{result.skipped:,} records lie before the oldest snapshot, where the replay began")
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
        print(f"  {machine:13} {counts_text(states)}")
    print(f"digest {result.digest}")
