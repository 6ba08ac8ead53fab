"""The trace formats that are recognised from their fields, and the custom format that `--map` describes."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..inputs import suggestion

UNITS_PER_S = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9, "d": 1 / 86_400}
REQUIRED = ("time", "input", "output")
MEANINGS = (*REQUIRED, "hashes", "images", "first_token", "last_token", "session", "think", "id", "parent")
"""What a field of a trace can hold. These are also the keys of `--map`."""
MAP_EXAMPLE = "--map time=created_at:ms,input=prompt,output=completion"


class Format(NamedTuple):
    """A layout of trace rows: which field holds what, and in which units."""

    name: str
    fields: Mapping[str, str]
    """The name of the field for each of the `MEANINGS` that the format has."""
    unit: str | None
    """The unit of a numeric time. None if times must be dates."""
    block_tokens: int = 512
    """How many tokens each block id covers."""
    optional: tuple[str, ...] = ("hashes", "images", "session", "think", "parent")
    """The meanings whose fields may be missing."""
    think_unit: str = "ms"

    def required_fields(self) -> list[str]:
        """Return the fields that a file must have to be in this format."""
        return [field for meaning, field in self.fields.items() if meaning not in self.optional]


def _fields(time: str, input: str, output: str, **others: str) -> dict[str, str]:
    return {"time": time, "input": input, "output": output, **others}


_MOONCAKE = _fields("timestamp", "input_length", "output_length", hashes="hash_ids")
_MOONCAKE_SESSIONS = _MOONCAKE | {"session": "session_id", "think": "delay"}
_MEASURED = _fields("queued_ts", "input_toks", "output_toks", first_token="first_token_ts", last_token="last_token_ts")
FORMATS = (
    Format("qwen-bailian", _MOONCAKE | {"id": "chat_id", "parent": "parent_chat_id"}, "s", block_tokens=16),
    Format("mooncake", _MOONCAKE_SESSIONS, "ms"),
    Format("mooncake", _MOONCAKE_SESSIONS, "ms", optional=("time", "hashes", "think")),
    Format("azure", _fields("TIMESTAMP", "ContextTokens", "GeneratedTokens", images="NumImages"), None),
    Format("burstgpt", _fields("Timestamp", "Request tokens", "Response tokens", session="Session ID"), "s"),
    Format("vidur", _fields("arrived_at", "num_prefill_tokens", "num_decode_tokens"), "s"),
    Format("measured-run", _MEASURED, "s", optional=("first_token", "last_token")),
)


def normalise_name(field: str) -> str:
    """Return a field's name in lower case, without spaces, underscores, hyphens or a byte order mark."""
    return re.sub(r"[\s_\ufeff-]", "", field).casefold()


def recognise(fields: Iterable[str], formats: Iterable[Format]) -> Format | None:
    """Return the first format whose required fields are all present, or None."""
    present = set(map(normalise_name, fields))
    return next(
        (format for format in formats if present.issuperset(map(normalise_name, format.required_fields()))), None
    )


def why_unrecognised(fields: list[str], formats: Iterable[Format]) -> str:
    """Return the error message for fields that match no format, naming the closest format if there is one."""
    present = set(map(normalise_name, fields))
    nearest = max(
        formats, key=lambda format: sum(1 if normalise_name(f) in present else -0.1 for f in format.required_fields())
    )
    missing = next(field for field in nearest.required_fields() if normalise_name(field) not in present)
    shown = ", ".join(repr(field[:40]) for field in fields[:20])
    if nearest.name == "mapped":
        return f"--map names {missing!r}, and the fields are {shown}{suggestion(missing, fields)}"
    if len(present & set(map(normalise_name, nearest.required_fields()))) > 1:
        return (
            f"it looks like the {nearest.name} format, but lacks {missing!r}; or name its fields, as in {MAP_EXAMPLE}"
        )
    return f"no known format has the fields {shown}: name yours, as in {MAP_EXAMPLE}"


def mapped_format(text: str) -> Format:
    """Parse the text of `--map`. Raises `ValueError` if it is malformed."""
    fields: dict[str, str] = {}
    for part in text.split(","):
        meaning, _, field = (word.strip() for word in part.partition("="))
        if meaning not in MEANINGS or not field or meaning in fields:
            raise ValueError(f"--map gives a field to each of {', '.join(MEANINGS)} at most once, so not {part!r}")
        fields[meaning] = field
    if missing := [meaning for meaning in REQUIRED if meaning not in fields]:
        raise ValueError(f"--map needs {missing[0]}=, as in {MAP_EXAMPLE}")
    if ("first_token" in fields) != ("last_token" in fields):
        raise ValueError("--map takes first_token= and last_token= together")
    if ("id" in fields) != ("parent" in fields):
        raise ValueError("--map takes id= and parent= together")
    if "think" in fields and not fields.keys() & {"session", "parent"}:
        raise ValueError("--map takes think= only with session= or parent=")
    if "think" in fields and ":" not in fields["think"]:
        raise ValueError("--map needs the unit of think=, as in think=delay:ms")
    units: dict[str, str] = {}
    for meaning in ("time", "think"):
        if ":" in fields.get(meaning, ""):
            fields[meaning], _, units[meaning] = fields[meaning].partition(":")
            if units[meaning] not in UNITS_PER_S:
                raise ValueError(f"--map: the unit of time is one of {', '.join(UNITS_PER_S)}, not {units[meaning]!r}")
    # A first turn has no parent and no think time, so the first row of JSON may lack those fields.
    return Format("mapped", fields, units.get("time"), optional=("think", "parent"), think_unit=units.get("think", "s"))
