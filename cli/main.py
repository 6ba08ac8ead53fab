"""Arguments and exit statuses. A command's module is imported only when it runs, so `--help` is quick."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

BAD_INPUT = 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvratchet", description="The control plane of disaggregated LLM serving.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, *, json: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=about, description=about)
        if json:
            subparser.add_argument("--json", action="store_true", help="print one JSON object")
        return subparser

    command("demo", "move blocks between two real processes, then replay and simulate", json=False)

    sim = command("sim", "replay a trace on a simulated cluster")
    sim.add_argument("trace", nargs="?", metavar="TRACE", help="a Mooncake trace (default: generated chat traffic)")
    sim.add_argument("--config", metavar="FILE", help="the cluster and its faults, in TOML")
    sim.add_argument("--seed", type=int, default=0, metavar="N")
    sim.add_argument("--log", metavar="FILE", help="write every node's records here")
    sim.add_argument("--requests", metavar="FILE", help="write one JSON line for each request, in trace order")

    replay = command("replay", "rebuild state from logs, checking each record against its machine")
    replay.add_argument("logs", nargs="+", metavar="LOG", help="a log, or module:name for a machine of your own")

    story = command("story", "tell what happened to a request, a room or a worker")
    story.add_argument("key", metavar="KEY", help="a request's or room's id, a node's name, or any entity's key")
    story.add_argument("logs", nargs="+", metavar="LOG")

    diagram = command("diagram", "print a machine as Mermaid", json=False)
    diagram.add_argument("machine", metavar="MACHINE", help="a built-in machine's name, or module:name")

    fuzz = command("fuzz", "run random clusters under random faults, and check every invariant")
    fuzz.add_argument(
        "--seeds", default="0:100", metavar="A:B", help="from A up to but not including B (default: 0:100)"
    )
    fuzz.add_argument("--jobs", type=int, default=1, metavar="N", help="processes to run them on")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    from ..events.log import DamagedLogError, LogError
    from .output import UsageError, complain

    try:
        status: int = import_module(f".{arguments.command}", __package__).run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again while it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UsageError, LogError) as error:
        complain(str(error))
        return 1 if isinstance(error, DamagedLogError) else BAD_INPUT
    except KeyboardInterrupt:
        return 130
    return status
