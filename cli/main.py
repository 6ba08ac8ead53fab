"""Defines the arguments of every command, runs the chosen command, and turns its errors into exit statuses.

A command's module is imported only when the command runs, so `--help` is quick.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

BAD_INPUT = 2
"""The exit status for bad arguments and unusable files."""
_ABOUT = (
    "The control plane of disaggregated LLM serving, built from logged state machines."
    " The commands that read logs, and diagram, also work on machines of your own."
)
_POLICIES = "least-load, round-robin, kv-affinity, or module:name for your own"
_TRACES = "CSV or JSON Lines, plain or .gz, or a coordinator's log"
_LOGS = "a log's file or postgresql:// URL, or a folder of files"
_WHERE_DEFAULTS_ARE = "For the defaults, see docs/reference/gateway.md#tuning in the manual."
"""`Coordinator` and `Timeouts` have these defaults, and importing them would slow `--help` down several times."""

_AddArgument = Callable[..., object]


class _Version(argparse.Action):
    """Prints the version. Unlike argparse's own action, it looks the version up only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(import_module("importlib.metadata").version("kvratchet"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    # Abbreviations are refused, since a new flag could make one ambiguous.
    parser = argparse.ArgumentParser(prog="kvratchet", description=_ABOUT, allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def parser_of(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    def command(name: str, about: str, *, json: bool = True) -> _AddArgument:
        """Add a command, and return the function that adds its arguments."""
        subparser = parser_of(name, about)
        if json:
            subparser.add_argument("--json", action="store_true", help="print one JSON object")
        return subparser.add_argument

    command("demo", "move blocks and serve requests with real processes, then replay and simulate", json=False)
    _add_planning_commands(command)
    _add_log_commands(command)

    add = command("diagram", "print a machine as Mermaid", json=False)
    add("machine", metavar="MACHINE", help="a built-in machine's name, or module:name")

    add = command("fuzz", "run random clusters under random faults, and check every invariant")
    add("--seeds", default="0:100", metavar="A:B", help="from A up to but not including B (default: 0:100)")
    add("--jobs", type=int, default=1, metavar="N", help="processes to run them on")

    _add_doctor(command("doctor", "check the transports on this host, or one of them between two hosts"))
    _add_gateway(parser_of("gateway", "serve OpenAI's routes in front of engines, and print the URL"))
    _add_coordinator(parser_of("coordinator", "serve a coordinator, and print its address"))
    return parser


def _add_doctor(add: _AddArgument) -> None:
    add("transports", nargs="*", metavar="TRANSPORT", help="only these, with status 1 if one fails")
    add("--gpu", type=int, metavar="INDEX", help="keep this host's blocks on that CUDA device")
    add("--device", metavar="NAME", help="this host's RDMA device; nixl and mooncake take several, with commas")
    add("--gid-index", type=int, metavar="N", help="the GID of that device, for rdma")
    add("--insecure", action="store_true", help="allow connections that are not authenticated")
    add("--listen", metavar="ADDRESS", help="check between two hosts, and listen here, as in tcp://10.0.0.1:7100")
    add("--advertise", metavar="ADDRESS", help="the address that the other host connects to, if that differs")
    add("--source", metavar="ADDRESS", help="receive from the host that listens there; without it, this host sends")
    add("--mib", type=_positive_int, metavar="N", help="the size of each room between the hosts (default: 512)")
    add("--block-kib", type=_positive_int, metavar="N", help="the size of each of its blocks (default: 32)")


def _add_planning_commands(command: Callable[..., _AddArgument]) -> None:
    add = command("plan", "find the cheapest deployment of a model that meets your latency targets")
    add("trace", nargs="?", metavar="TRACE", help=f"{_TRACES} (default: generated chat traffic)")
    add("--model", required=True, metavar="CONFIG", help="a config.json, its folder, or a model's name on Hugging Face")
    add("--gpu", required=True, action="append", metavar="NAMES", help="as in H200,B200; H200=3.5 adds an hour's price")
    add("--max-gpus", type=_positive_int, default=32, metavar="N", help="the most to use (default: %(default)s)")
    _add_targets(add, gaps=True)
    add("--engine", choices=["vllm", "sglang", "trtllm"], default="vllm", help="default: %(default)s")
    add("--weights", choices=["bf16", "fp8", "fp4", "int4"], help="their precision (default: the checkpoint's)")
    add("--kv", choices=["bf16", "fp8"], default="bf16", help="the precision of KV (default: %(default)s)")
    add("--constants", metavar="FILE", help="what kvratchet fit wrote (default: the library's own)")
    _add_rate(add)
    add("--seed", type=int, default=0, metavar="N", help="the random seed (default: %(default)s)")
    add("--flags", action="store_true", help="also print the answer's flags for vLLM or SGLang, as --engine says")
    add("--out", metavar="FILE", help="write the answer's scenario here, for sim or for sweep --one-down")
    add("--report", metavar="FILE", help="write an HTML page with charts")
    _add_trace_options(add)
    _add_executor(add)

    add = command("sim", "replay a trace on a simulated cluster")
    _add_simulation_options(add)
    add("--policy", metavar="NAME", help=f"overrides the scenario's routing policy: {_POLICIES}")
    _add_rate(add)
    add("--full", action="store_true", help="run the whole protocol even without faults: slower, with the same results")
    add("--log", metavar="FILE", help="write every node's records here")
    add("--requests", metavar="FILE", help="write one JSON line for each request, in trace order")

    add = command("trace", "describe a trace")
    add("trace", metavar="TRACE", help=_TRACES)
    _add_rate(add)
    _add_trace_options(add)

    add = command("sweep", "find how many of a scenario's workers meet your latency targets")
    _add_simulation_options(add)
    for role in ("prefill", "decode", "union", "encode"):
        add(f"--{role}", action="append", default=[], metavar="COUNTS", help="worker counts to try, as in 1-4 or 2,4,8")
    add("--policy", action="append", default=[], metavar="NAMES", help=f"comma-separated policies to try: {_POLICIES}")
    add("--rate", action="append", default=[], metavar="TIMES", help="multipliers of the rate to try, as in 1,1.5,2")
    add("--one-down", action="store_true", help="the targets must also hold without any one worker")
    _add_executor(add)

    add = command("calibrate", "fit a scenario's timings to a measured run")
    add("trace", metavar="RUN", help="a measured run, such as what aiperf or vllm bench serve --save-detailed wrote")
    add("--config", required=True, metavar="FILE", help="the cluster that it ran on, in TOML")
    add("--out", required=True, metavar="FILE", help="write that scenario here, with the timings")
    _add_trace_options(add)
    _add_executor(add)

    add = command("fit", "fit the constants of the estimates to a table of benchmark results")
    add("runs", metavar="RUNS", help="a CSV file with one row for each benchmark run")
    add("--models", metavar="FOLDER", help="where the runs' models have their folders (default: beside RUNS)")
    add("--out", required=True, metavar="FILE", help="write the constants here, as JSON")
    _add_executor(add)


def _add_log_commands(command: Callable[..., _AddArgument]) -> None:
    add = command("replay", "rebuild state from logs, checking each record against its machine")
    add("logs", nargs="+", metavar="LOG", help="a log, or module:name for a machine of your own")

    add = command("story", "show what happened to a request, a room, a worker or an entity of your own machine")
    add("key", metavar="KEY", help="a request's or room's id, a worker's name, or any entity's key")
    add("logs", nargs="+", metavar="LOG", help=_LOGS)

    add = command("stuck", "list what has waited too long or is quarantined")
    add("logs", nargs="+", metavar="LOG", help=_LOGS)
    add("--after", type=float, default=60, metavar="SECONDS", help="the least wait to list (default: %(default)s)")
    add("--node", metavar="NAME", help="only this node")

    add = command("state", "show every unfinished entity, as of any record")
    add("logs", nargs="+", metavar="LOG", help=f"{_LOGS}; or module:name, for the data of a machine of your own")
    add("--node", metavar="NAME", help="only this node")
    add("--at", type=_positive_int, metavar="SEQ", help="as of this record (default: the last)")
    add("--all", action="store_true", help="also the entities that have ended")

    add = command("records", "filter, export or follow the records of logs", json=False)
    add("logs", nargs="+", metavar="LOG", help=f"{_LOGS}; or module:name, for the nested states of your own machine")
    add("--json", action="store_true", help="print JSON Lines")
    add("--follow", action="store_true", help="keep printing new records, until interrupted")
    add("--new", action="store_true", help="like --follow, but skip the existing records")
    add("--node", metavar="NAME", help="only this node")
    add("--machine", metavar="NAME", help="only this machine")
    add("--key", metavar="PATTERN", help="only matching keys, with * and ? as in a shell")
    add("--event", metavar="TAG", help="only this type of event")
    add("--state", metavar="NAME", help="only records that leave their entity in this state, or in one inside it")
    add("--verdict", choices=["applied", "ignored", "rejected"], help="only this verdict")

    add = command("report", "write the simulator's HTML page for a live run", json=False)
    add("logs", nargs="+", metavar="LOG", help=_LOGS)
    add("--out", required=True, metavar="FILE", help="write the page here")
    _add_targets(add)


def _add_targets(add: _AddArgument, *, gaps: bool = False) -> None:
    latencies = {"ttft": "the first token", "tpot": "an answer's mean time per token", "e2e": "the whole answer"}
    for flag, what in (latencies | {"itl": "the gap between two tokens"} if gaps else latencies).items():
        add(f"--{flag}-ms", action="append", default=[], metavar="p99=MS", help=f"a target for {what}; or mean=, p50=")


def _add_rate(add: _AddArgument) -> None:
    add("--rate", type=float, default=1, metavar="TIMES", help="multiplies the rate of arrivals")


def _add_trace_options(add: _AddArgument) -> None:
    add("--map", metavar="FIELDS", help="for any other format, as in time=created_at:ms,input=prompt,output=completion")
    add("--window", metavar="FROM:TO", help="only the requests of these seconds, counted from the first")
    add("--trace-block-tokens", type=_positive_int, metavar="N", help="the tokens that one hash in the trace covers")
    add("--image-tokens", type=_positive_int, default=576, metavar="N", help="tokens per image (default: %(default)s)")


def _add_simulation_options(add: _AddArgument) -> None:
    add("trace", nargs="?", metavar="TRACE", help=f"{_TRACES} (default: generated chat traffic)")
    add("--config", metavar="FILE", help="the cluster and its faults, in TOML")
    _add_targets(add, gaps=True)
    add(
        "--concurrency", type=_positive_int, metavar="N", help="keep this many requests under way, whatever their times"
    )
    add("--seed", type=int, default=0, metavar="N", help="the random seed (default: %(default)s)")
    add("--report", metavar="FILE", help="write an HTML page with charts")
    _add_trace_options(add)


def _add_executor(add: _AddArgument) -> None:
    add("--jobs", type=_positive_int, metavar="N", help="processes to run on (default, and at most: one for each core)")
    add("--executor", metavar="MODULE:NAME", help="run on this concurrent.futures executor, or factory of one")


def _positive_int(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"it is a whole number from 1 up, not {text!r}")
    return int(text)


def _add_gateway(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--union URL] [--prefill URL] [--decode URL] [--coordinator ADDRESS] [options]"
    add = parser.add_argument_group("engines").add_argument
    for role, about in {
        "union": "a stock engine that serves whole requests",
        "prefill": "an engine with our connector that computes prompts",
        "decode": "an engine with our connector that generates answers",
    }.items():
        add(f"--{role}", action="append", default=[], metavar="URL", help=f"{about}; may be repeated")
    add("--engine-api-key", metavar="KEY", help="the key that engines want (default: KVRATCHET_ENGINE_API_KEY)")
    about = "the most requests that an engine given by URL gets at once (default: no limit)"
    add("--max-requests", type=_positive_int, metavar="N", help=about)

    add = parser.add_argument_group("HTTP", "How clients reach the gateway.").add_argument
    add("--host", default="127.0.0.1", help="the address at which clients connect (default: %(default)s)")
    add("--port", type=int, default=8000, help="the port at which clients connect (default: %(default)s)")
    add("--api-key", metavar="KEY", help="the key that clients must give (default: KVRATCHET_API_KEY)")
    add("--no-api-key", action="store_true", help="let --host go beyond loopback without a key")
    add("--allow-media-urls", action="store_true", help="let requests name images and other media for engines to fetch")
    for flag, (default, about) in {
        "--max-wait": (10, "how long a new request may wait for a busy engine, and any request while no engine is up"),
        "--drain-delay": (2, "how long new requests are still served after SIGTERM"),
        "--drain-timeout": (600, "how long open requests may take after a signal"),
    }.items():
        add(flag, type=float, default=default, metavar="SECONDS", help=f"{about} (default: %(default)s)")

    about = "How the gateway talks to a coordinator, or to engines that register themselves. Clients never use this."
    add = parser.add_argument_group("cluster", about).add_argument
    add("--coordinator", metavar="ADDRESS", help="share this coordinator and its engines, in place of embedding one")
    about = "where those connect, as in tcp://10.0.0.5:7101; for HTTP, see --host (default: loopback, a free port)"
    add("--listen", metavar="ADDRESS", help=about)
    _add_network_options(add)
    add("--name", help="the node's name (default: from the port)")
    add("--log", metavar="LOG", help="a file or postgresql:// URL (default: gateway.db, or none with --coordinator)")
    _add_log_size(add)
    _add_tuning(
        parser, "With --coordinator, give those from --policy to --attempt-timeout to the coordinator instead. "
    )


def _add_coordinator(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--listen ADDRESS] [--log LOG] [options]"
    add = parser.add_argument_group("cluster").add_argument
    about = "where workers, routers and gateways connect (default: %(default)s)"
    add("--listen", default="tcp://127.0.0.1:7100", metavar="ADDRESS", help=about)
    _add_network_options(add)
    add("--name", default="coordinator", help="the node's name (default: %(default)s)")
    add("--metrics-port", type=_positive_int, metavar="PORT", help="serve Prometheus metrics on the host of --listen")

    add = parser.add_argument_group("log and failover").add_argument
    add("--log", metavar="LOG", help="write its records to this file or postgresql:// URL")
    _add_log_size(add)
    add("--durable", action="store_true", help="sync the log before each effect, and resume from it after a restart")
    add("--standby", action="store_true", help="follow a shared log, and lead whenever no other of this name does")
    add = _add_tuning(parser)
    add("--lease", type=float, metavar="SECONDS", help="a leader's silence after which a standby takes over")


def _add_network_options(add: _AddArgument) -> None:
    add("--advertise", metavar="ADDRESS", help="the address that peers connect to, if it differs from --listen")
    add("--insecure", action="store_true", help="let --listen go beyond loopback without KVRATCHET_SECRET")
    add("--discovery", metavar="URL", help="publish the address under --name, as in etcd://10.0.0.1:2379,10.0.0.2:2379")


def _add_log_size(add: _AddArgument) -> None:
    add("--log-gb", type=float, default=1, metavar="GB", help="history to keep (default: %(default)s)")


def _add_tuning(parser: argparse.ArgumentParser, note: str = "") -> _AddArgument:
    """Add the group of options for routing, retries and timeouts, and return the function that adds more to it."""
    add = parser.add_argument_group("tuning", note + _WHERE_DEFAULTS_ARE).add_argument
    add("--policy", metavar="NAME", help=f"{_POLICIES} (default: kv-affinity)")
    add("--kv-weight", action="append", default=[], metavar="ROLE=WEIGHT", help="the weight of KV in a role's score")
    for flag, about in {
        "--seed": "the random seed that breaks ties",
        "--retries": "retries for each request",
        "--max-queue": "requests that may wait for a worker",
        "--index-blocks": "cached blocks that routing remembers",
        "--local-prefill-tokens": "uncached tokens up to which a decode engine computes a prompt itself",
    }.items():
        add(flag, type=int, metavar="N", help=about)
    for flag, about in {
        "--backoff": "the delay before the first retry",
        "--queue-timeout": "how long any request may wait for a worker; a gateway's --max-wait may end the wait sooner",
        "--attempt-timeout": "how long an attempt may take to its first token; it then has as long again to finish",
        "--stall-timeout": "the time without progress after which a worker is abnormal",
        "--heartbeat": "the time between heartbeats",
        "--suspect": "the silence after which a worker is abnormal and a router's requests end",
        "--busy": "the silence that is allowed in place of --suspect while a peer's process still accepts"
        " connections, as when it compiles a model",
        "--retire": "the silence after which a worker is dropped",
    }.items():
        add(flag, type=float, metavar="SECONDS", help=about)
    return add


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status.

    Args:
        argv: The arguments without the program's name. By default, those of the process.

    Returns:
        0 on success, 1 if a check failed or a log is damaged, 2 for bad input, and 130 after an interrupt.
    """
    arguments = _parser().parse_args(argv)
    from ..events.extras import MissingExtraError
    from ..events.log.store import DamagedLogError, LogError
    from ..sim.scheduler import StalledError
    from .output import UsageError, print_error

    try:
        status: int = import_module(f".{arguments.command}", __package__).run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Redirect the output, or Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UsageError, LogError, MissingExtraError, StalledError) as error:
        print_error(str(error))
        return 1 if isinstance(error, DamagedLogError | StalledError) else BAD_INPUT
    except KeyboardInterrupt:
        return 130
    return status
