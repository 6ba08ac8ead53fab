import os
from argparse import Namespace

import msgspec

from ..events.reading import read_log
from ..sim.story import tell
from .output import UsageError, print_json


def run(arguments: Namespace) -> int:
    paths: list[str] = list({os.path.realpath(path): path for path in arguments.logs}.values())
    story = tell(arguments.key, lambda: (record for path in paths for record in read_log(path)))
    if not story.records:
        raise UsageError(f"{', '.join(paths)}: no request, room, worker or entity is named {arguments.key!r}")
    if arguments.json:
        records = msgspec.to_builtins([msgspec.structs.asdict(record) for record in story.records])
        print_json({"records": records, "waiting": story.waiting, "missing_logs": story.missing_logs})
    else:
        print(story)
    return 0
