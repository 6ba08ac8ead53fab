"""Reads a request's JSON body, and removes or refuses what a client may not ask of an engine."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, cast

import msgspec
from msgspec import Raw

from .errors import HttpError

MAX_BODY_BYTES = 64 * 2**20
MAX_COMMAS, MAX_MARKS, MAX_FIELDS = 4_000_000, 500_000, 1000
"""Marks are colons and opening brackets. These limits bound the time and the memory that parsing takes."""

_NAMES_ADDRESSES = ("kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room")
_CHOOSES_A_RANK = ("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank")
_MEDIA_KEYS = ("image_url", "audio_url", "video_url", "file_url")
_SGLANG_MEDIA_FIELDS, _SGLANG_INPUT_KEYS = ("image_data", "video_data", "audio_data"), ("image", "video")
"""Where SGLang's routes for classification and embeddings take a URL, or the path of a file."""
_WITHOUT_MEDIA = ("prompt", "tools", "response_format", "structured_outputs", "metadata", "text")
_MAY_SPELL_URL = re.compile(rb"url|\\u007[25]|\\u006[cC]")
_OFF = (b"null", b"false", b"0", b"0.0", b"[]", b"{}", b'""')

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class Body:
    """A JSON object whose values are decoded only when they are asked for, since prompts are large.

    Raises:
        HttpError: The data is no JSON object, or asks an engine to fetch media although that is not allowed.
    """

    def __init__(self, data: bytes, *, allow_media_urls: bool) -> None:
        if len(data) > MAX_MARKS and (data.count(b",") > MAX_COMMAS or sum(map(data.count, b":[{")) > MAX_MARKS):
            raise HttpError(413, f"a request may have {MAX_COMMAS:,} commas, and {MAX_MARKS:,} colons and brackets")
        try:
            self.fields: dict[str, Raw] = _decode_fields(data.removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise HttpError(400, f"the body is not a JSON object: {error}") from None
        if len(self.fields) > MAX_FIELDS:
            raise HttpError(413, f"a request may have up to {MAX_FIELDS:,} fields")
        self.size = len(data)
        self.prompt_count = len(self.prompts()) if bytes(self.fields.get("prompt", b"")).startswith(b"[") else 1
        for name in (*_NAMES_ADDRESSES, *_CHOOSES_A_RANK):
            self.fields.pop(name, None)
        if extras := self.get("vllm_xargs", dict[str, Raw]):  # vLLM also reads its transfer parameters from here.
            kept = {name: value for name, value in extras.items() if name not in _NAMES_ADDRESSES}
            self.fields["vllm_xargs"] = Raw(msgspec.json.encode(kept))
        if not allow_media_urls and _MAY_SPELL_URL.search(data):
            _refuse_media_urls([self.get(name) for name in self.fields if name not in _WITHOUT_MEDIA])
        if not allow_media_urls:
            _refuse_media_urls([{"image_url": media} for media in self._sglang_media()])

    def get(self, name: str, kind: Any = Any) -> Any:
        """Return a field's value, or None if it is absent or null. Raise `HttpError` if it is not of that kind."""
        if (raw := self.fields.get(name)) is None or bytes(raw) == b"null":
            return None
        try:
            return msgspec.json.decode(raw, type=kind, strict=False)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise HttpError(400, f"{name} is not valid: {error}") from None

    def uses(self, name: str) -> bool:
        """Return whether a field is given, and is neither false, zero nor empty."""
        return name in self.fields and bytes(self.fields[name]) not in _OFF

    def prompts(self) -> list[Any]:
        """Return a completion's prompts, each a text or a list of token ids."""
        prompt = self.get("prompt")
        is_list = isinstance(prompt, list) and len(cast(list[Any], prompt)) > 0 and not isinstance(prompt[0], int)
        return cast(list[Any], prompt if is_list else [prompt])

    def _sglang_media(self) -> Iterator[Any]:
        unvisited = [self.get(name) for name in _SGLANG_MEDIA_FIELDS]
        if b"{" in bytes(self.fields.get("input", b"")) and isinstance(items := self.get("input"), list):
            parts = (cast(dict[str, Any], item) for item in cast(list[Any], items) if isinstance(item, dict))
            unvisited += [part.get(key) for part in parts for key in _SGLANG_INPUT_KEYS]
        while unvisited:
            if isinstance(value := unvisited.pop(), list):
                unvisited += cast(list[Any], value)
            elif value is not None:
                yield value


def _refuse_media_urls(unvisited: list[Any]) -> None:
    """Raise `HttpError` if any of these values has a part that names media by a URL other than `data:`."""
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list):
            unvisited += [each for each in cast(list[Any], value) if isinstance(each, list | dict)]
        elif isinstance(value, dict):
            part = cast(dict[str, Any], value)
            source = part if part.get("type") == "url" else None
            for media in (source, part.get("source"), *map(part.get, _MEDIA_KEYS)):
                url = cast(dict[str, Any], media).get("url") if isinstance(media, dict) else media
                is_label = media is part.get("source") and isinstance(media, str)
                if isinstance(url, str) and not (is_label or url.startswith("data:")):
                    raise HttpError(400, "this gateway does not let engines fetch media: send it in a data: URL")
            # The arguments of an earlier tool call are text to the engine, whatever they look like.
            is_tool_call = part.get("type") == "tool_use"
            unvisited += [each for name, each in part.items() if not (is_tool_call and name == "input")]
