"""Arguments and exit statuses. A command's module is imported only when it runs, so `--help` is quick."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

BAD_INPUT = 2
_POLICIES = "least-load, round-robin, kv-affinity, or module:name for your own"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvratchet", description="The control plane of disaggregated LLM serving.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, *, json: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=about, description=about)
        if json:
            subparser.add_argument("--json", action="store_true", help="print one JSON object")
        return subparser

    command("demo", "move blocks and serve requests with real processes, then replay and simulate", json=False)

    sim = command("sim", "replay a trace on a simulated cluster")
    sim.add_argument("trace", nargs="?", metavar="TRACE", help="a Mooncake trace (default: generated chat traffic)")
    sim.add_argument("--config", metavar="FILE", help="the cluster and its faults, in TOML")
    sim.add_argument("--policy", metavar="NAME", help=f"in place of the scenario's: {_POLICIES}")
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

    doctor = command("doctor", "move blocks with each transport, and say why those that fail cannot work here")
    doctor.add_argument("transports", nargs="*", metavar="TRANSPORT", help="only these, with status 1 if one fails")
    doctor.add_argument("--insecure", action="store_true", help="also start those that listen on every address")

    _add_coordinator(command("coordinator", "serve a coordinator, and print its address", json=False).add_argument)
    return parser


def _add_coordinator(add: Callable[..., object]) -> None:
    add("--listen", default="tcp://127.0.0.1:7100", metavar="ADDRESS", help="default: %(default)s")
    add("--advertise", metavar="ADDRESS", help="what peers dial, if that differs")
    add("--data-port", type=int, default=0, metavar="PORT", help="the node's second port (default: any)")
    add("--insecure", action="store_true", help="listen beyond loopback without KVRATCHET_SECRET")
    add("--name", default="coordinator", help="of its node")
    add("--log", metavar="FILE", help="write its records here")
    add("--policy", default="least-load", metavar="NAME", help=f"{_POLICIES} (default: %(default)s)")
    add("--kv-weight", action="append", default=[], metavar="ROLE=WEIGHT", help="of KV in that role's score")
    for flag, about in {
        "--seed": "decides ties",
        "--retries": "for each request",
        "--max-queue": "requests that may wait for a worker",
        "--index-blocks": "cached blocks that routing remembers",
    }.items():
        add(flag, type=int, metavar="N", help=about)
    for flag, about in {
        "--backoff": "before the first retry",
        "--queue-timeout": "for a request to get workers",
        "--attempt-timeout": "for the first token, and again for the last",
        "--stall-timeout": "without progress, after which a worker is abnormal",
        "--heartbeat": "between heartbeats",
        "--suspect": "of silence, after which a worker is abnormal and a router's requests end",
        "--retire": "of silence, after which a worker is dropped",
    }.items():
        add(flag, type=float, metavar="SECONDS", help=about)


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
