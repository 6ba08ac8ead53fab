"""`kvratchet story`: shows what happened to a request, a room, a worker or an entity of a user's machine."""

import os
from argparse import Namespace

from ..analysis.story import build_story
from ..events.log.locations import display_location, is_url
from .logs import as_json, open_logs, report_damage
from .output import UsageError, print_json


def run(arguments: Namespace) -> int:
    if os.path.exists(arguments.key) and not (os.path.exists(arguments.logs[-1]) or is_url(arguments.logs[-1])):
        raise UsageError(f"{arguments.logs[-1]}: no such file; the key comes first, and then the logs")
    with open_logs(arguments.logs) as stores:
        story = build_story(arguments.key, stores)
    if not (story.records or story.damage):
        logs = ", ".join(map(display_location, arguments.logs))
        raise UsageError(
            " ".join([f"{logs}: no request, room, worker or entity is named {arguments.key!r}.", *story.gaps[:3]])
        )
    if arguments.json:
        records = list(map(as_json, story.records))
        print_json(
            {"records": records, "waiting": story.waiting, "missing_logs": story.missing_logs, "gaps": story.gaps}
        )
    else:
        print(story)
    return report_damage(story.damage)
