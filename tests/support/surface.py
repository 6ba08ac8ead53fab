"""Everything that a user's program can depend on, a line for each. Run it to print `tests/surface.txt` anew."""

import ast
import enum
import inspect
import json
import re
import tempfile
import textwrap
from contextlib import chdir, redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

import msgspec
import numpy as np
from helpers import ROOT, eventually

from kvratchet.cli.main import BAD_INPUT, _parser, main
from kvratchet.connectors.common.settings import Settings
from kvratchet.connectors.vllm.scheduler_side import Params
from kvratchet.events import read_log
from kvratchet.fsm.serving.policies import POLICIES
from kvratchet.fsm.serving.worker_protocol import Task
from kvratchet.runtime import Metrics, Node
from kvratchet.runtime.cache.block_cache import CacheStats
from kvratchet.runtime.rooms.service import Quarantined
from kvratchet.runtime.services import BUILT_IN
from kvratchet.sim.audit.safety import Violation
from kvratchet.sim.nodes import NODE_OPTIONS, RANK_OPTIONS
from kvratchet.sim.planning.scenario import Scenario
from kvratchet.sim.traces.trace import Arrival

PACKAGES = ["runtime", "fsm", "events", "transports", "sim", "sim.planning", "sim.testing", "sim.conformance"]
RETURNED = [Arrival, CacheStats, Quarantined, Task, Violation]
MADE_BY_THE_LIBRARY = re.compile(
    "Agreement|Assignment|Attempt|Candidate|Demand|Endpoint|Follower|Lease|Pool|RankFailure|Receipt|Receiver|Request|Room|Sender"
    "|WorkerGroup|WorkerInfo|Entity|Record|Listener|Memory|Site|WriteOrder"
)
# Other modules of ours use these, so they have no underscore. The manual never mentions them.
INTERNAL = {
    "Arrival": "image_tokens ttft_s e2e_s",
    "Candidate": "incoming_tokens key",
    "Demand": "prefix_match",
    "Endpoint": "source",
    "Entity": "seq created_seq parents",
    "Machine": "accepts check_events codec edges events has_exact_deadlines has_mutable_types initial_data"
    " is_built_in keep_open max_tombstones mutable_events ranks read_event shed states survives_restart table"
    " tombstone_s tree upgrades watched_peers",
    "Memory": "gather geometry is_event_done name note_stream prepare read record_event record_events_on_noted_streams"
    " scatter tensors writing",
    "Site": "advertised is_loopback port",
    "Task": "assign avoid payload_bytes resumptions",
    **dict.fromkeys(["Transport", "RdmaTransport", "MooncakeTransport", "TcpTransport"], "awaits_kernels is_taken"),
    "TransportSuite": "setup_method teardown_method",
    "WriteOrder": "blocks memory number offset pool source target",
}
KEYED_BY_DATA = {"outcomes", "served_by", "failures", "unreached", "data", "event", "unchecked"}


def surface():
    return list(dict.fromkeys([*_python(), *_flags(), *_json(), *_settings(), *_machines(), *_metrics(), *_words()]))


def _python():
    for package in PACKAGES:
        module = import_module(f"kvratchet.{package}")
        for name in sorted(module.__all__):
            yield from _described(f"{package}.{name}", getattr(module, name))
    for name in import_module("kvratchet.connectors.vllm").__all__:
        yield f"connectors.vllm.{name}"
    yield f"sim.World.spawn options: {' '.join(sorted([*NODE_OPTIONS, *RANK_OPTIONS]))}"
    for kind in RETURNED:
        yield from _described(f"returned {kind.__name__}", kind)


def _described(path, thing):
    if inspect.isfunction(thing):
        yield path + _signature(thing)
    elif not inspect.isclass(thing):
        yield f"{path} = {thing!r}" if isinstance(thing, str | float) else path
    elif issubclass(thing, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value}" for member in thing)
    else:
        if issubclass(thing, Exception):
            built_in = next(base for base in thing.__mro__ if base.__module__ == "builtins")
            yield f"{path}: {built_in.__name__}"
        else:
            is_ours_to_make = thing in RETURNED or MADE_BY_THE_LIBRARY.fullmatch(thing.__name__)
            yield path + ("" if is_ours_to_make else _signature(thing))
        if issubclass(thing, tuple):
            yield f"{path} unpacks as: {' '.join(thing._fields)}"
        for name in sorted(_members(thing) - set(INTERNAL.get(thing.__name__, "").split())):
            member = getattr(thing, name, None)
            yield f"{path}.{name}" + (_signature(member) if callable(member) else "")


def _members(kind):
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("kvratchet"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return {name for name in names if not re.match("_(?!_a?enter__)|test_", name)}


def _signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    text = re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(inspect.Signature(parameters)))
    return text + " async" * inspect.iscoroutinefunction(function)


def _flags():
    yield "kvratchet --version"
    yield f"kvratchet exits on bad input with {BAD_INPUT}"
    [commands] = _parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        yield f"kvratchet {command}"
        for action in parser._actions[1:]:
            name = action.option_strings[0] if action.option_strings else f"{action.metavar}{action.nargs or ''}"
            value = "" if action.nargs == 0 or not action.option_strings else f" {'|'.join(action.choices or 'X')}"
            yield f"kvratchet {command} {name}{value}" + (f" = {action.default}" if action.default else "")


def _json():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        times = [(n, 100 + 50 * n, 5 + n, n + 0.02 + n / 200, n + 0.1 + n / 50) for n in range(6)]
        rows = "".join(",".join(map(str, row)) + "\n" for row in times)
        Path("run.csv").write_text("queued_ts,input_toks,output_toks,first_token_ts,last_token_ts\n" + rows)
        Path("chat.jsonl").write_text('{"timestamp": 0, "input_length": 512, "output_length": 5, "hash_ids": [1]}')
        Path("one.toml").write_text("[union]\nworkers = 1")
        for line in [
            "sim chat.jsonl --log run.db --requests requests.jsonl --ttft-ms p99=1",
            "trace chat.jsonl",
            "trace run.csv",
            "sweep chat.jsonl --config one.toml --union 1 --ttft-ms p99=900 --jobs 1",
            "calibrate run.csv --config one.toml --out fitted.toml --jobs 1",
            f"plan chat.jsonl --model {ROOT}/examples/models/llama-3.1-8b.json --gpu H100 --max-gpus 1"
            " --ttft-ms p99=900 --jobs 1",
            "replay run.db",
            "story 0 run.db",
            "state run.db --all",
            "records run.db",
            "fuzz --seeds 0:1",
            "doctor tcp",
        ]:
            yield from _printed(line)
        yield from _keys("sim --requests", json.loads(Path("requests.jsonl").read_text()))
        with Node("n", log="stuck.db") as node:
            node.sender(1, node.register("kv", np.ones((1, 1))))
            eventually(lambda: list(read_log("stuck.db")))
            yield from _printed("stuck stuck.db --after 0")


def _printed(line):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as errors:
        assert main([*line.split(), "--json"]) == 0, errors.getvalue()
    yield from _keys(f"{line.split()[0]} --json", json.JSONDecoder().raw_decode(out.getvalue())[0])


def _keys(path, value):
    if isinstance(value, list) and value:
        yield from _keys(f"{path}[]", value[0])
    elif isinstance(value, dict):
        yield f"{path}: {' '.join(sorted(value))}"
        for key in sorted(value.keys() - KEYED_BY_DATA):
            yield from _keys(f"{path}.{key}", value[key])


def _settings():
    yield from _fields("scenario ", msgspec.inspect.type_info(Scenario))
    yield from _fields("kv_connector_extra_config ", msgspec.inspect.type_info(Settings))
    yield from _fields("kv_transfer_params ", msgspec.inspect.type_info(Params))


def _fields(path, kind):
    if isinstance(kind, msgspec.inspect.StructType):
        path += f"{kind.tag}." if kind.tag else ""
        for field in kind.fields:
            is_plain = isinstance(field.default, str | int | float)
            yield path + field.encode_name + (f" = {field.default!r}" if is_plain else "")
            yield from dict.fromkeys(_fields(f"{path}{field.encode_name}.", field.type))
    for inner in (*getattr(kind, "types", ()), *(getattr(kind, name, None) for name in ("type", "item_type"))):
        yield from _fields(path, inner) if inner else ()


def _machines():
    """The fields of stored events are in `tests/logs/format-*/shapes.json`."""
    for machine in BUILT_IN:
        yield f"machine {machine.name} states: {' '.join(machine.states)}"
        yield f"machine {machine.name} events: {' '.join(sorted(e.__struct_config__.tag for e in machine.events))}"


def _metrics():
    with Node("n") as node:
        metrics = Metrics(node)
        node.sender(1, node.register("kv", np.ones((1, 1)))).abort()
        node._host.flush()
        for family in metrics.collect():
            labels = sorted({label for sample in family.samples for label in sample.labels})
            yield f"metric {family.name}: {' '.join([family.type, *labels])}"


def _words():
    """That programs compare with, or set."""
    yield from (f"policy {name}" for name in POLICIES)
    sources = [path for folder in ("events", "fsm", "runtime", "transports") for path in (ROOT / folder).rglob("*.py")]
    text = "".join(path.read_text() for path in sources)
    fronts = "".join(path.read_text() for folder in ("cli", "connectors") for path in (ROOT / folder).rglob("*.py"))
    yield from (f"environment {name}" for name in sorted({*re.findall(r'"(KVRATCHET_\w+)"', text + fronts)}))
    constants = dict(re.findall(r'(?m)^([A-Z_]+) = "(\w+)"$', text))
    codes = {
        literal or constants.get(constant)
        for first_argument in re.findall(r"Failure\(\s*([^,()]*),", text)
        for literal, constant in re.findall(r'"(\w+)"|\b([A-Z_]{4,})\b', first_argument)
    }
    yield from (f"failure code {code}" for code in sorted(filter(None, codes)))


if __name__ == "__main__":
    print(*surface(), sep="\n")
