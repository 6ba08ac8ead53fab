"""Finds a checkpoint on this host, and digests samples of its weights. Reading all of them could take minutes."""

import json
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from .facts import digest

_SAMPLE_BYTES = 1024
_MAX_SAMPLED_TENSORS = 4096
_SAMPLES_OF_OTHER_FILES = 1024
_LONGEST_HEADER = 100_000_000
"""The limit of the safetensors format."""
_PATTERNS = ("consolidated*.safetensors", "*.safetensors", "*model*.bin", "*.gguf", "consolidated*.pt*", "*model*.pt")
"""The kinds of weight file, in the order in which engines prefer them. A cloned folder may have several kinds."""


class _Tensor(NamedTuple):
    """A tensor in a safetensors file. `kind` is its dtype and shape, and `start` and `size` are in bytes."""

    name: str
    kind: str
    file: Path
    start: int
    size: int


def find_checkpoint(model: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    """Return a model's local path, or its folder in the Hugging Face cache, or None. It downloads nothing."""
    if os.path.exists(model):
        return Path(model)
    try:
        cache = cache or str(import_module("huggingface_hub.constants").HF_HUB_CACHE)
        folder = Path(cache, f"models--{model.replace('/', '--')}")
        commit = getattr(revision, "resolved", None) or revision or "main"
        if (reference := folder / "refs" / commit).is_file():
            commit = reference.read_text().strip()
        return snapshot if (snapshot := folder / "snapshots" / commit).is_dir() else None
    except (ImportError, OSError, ValueError):
        return None


def weights_digest(checkpoint: Path) -> str | None:
    """Return a digest that is the same for every copy of a checkpoint, or None if it has no readable weights."""
    try:
        files = _weight_files(checkpoint)
        if not files:
            return None
        samples = _tensor_samples(files) if files[0].suffix == ".safetensors" else _file_samples(files)
        return digest(b"".join(samples))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # The last four come from a damaged header.
        return None


def _weight_files(checkpoint: Path) -> list[Path]:
    """Return the files that an engine would load the weights from."""
    if checkpoint.is_file():
        return [checkpoint]
    for pattern in _PATTERNS:
        if files := sorted(checkpoint.glob(pattern)):
            index = checkpoint / "model.safetensors.index.json"
            if pattern == "*.safetensors" and index.is_file():  # Engines load only the files that the index lists.
                listed = set(json.loads(index.read_bytes())["weight_map"].values())
                return [file for file in files if file.name in listed]
            return files
    return []


def _tensor_samples(files: list[Path]) -> Iterator[bytes]:
    """Yield each tensor's name, shape and samples, in an order that does not depend on the split into files."""
    # A large model has tens of thousands of experts' tensors, so those are the ones that go unread.
    tensors = sorted((t for file in files for t in _tensors_in(file)), key=lambda t: (".experts." in t.name, t))
    for number, tensor in enumerate(tensors):
        yield f"{tensor.name} {tensor.kind}".encode()
        if number < _MAX_SAMPLED_TENSORS:
            yield _sample(tensor.file, tensor.start, tensor.size, places=3)


def _tensors_in(file: Path) -> list[_Tensor]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, _LONGEST_HEADER)))
    tensors: list[_Tensor] = []
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            tensors.append(_Tensor(name, f"{entry['dtype']}{entry['shape']}", file, 8 + length + start, end - start))
    return tensors


def _file_samples(files: list[Path]) -> Iterator[bytes]:
    """Yield evenly spaced samples of files whose format is not parsed."""
    for file in files:
        yield _sample(file, 0, file.stat().st_size, places=max(3, _SAMPLES_OF_OTHER_FILES // len(files)))


def _sample(file: Path, start: int, size: int, *, places: int) -> bytes:
    """Read evenly spaced pieces of a range of a file, or the whole range if it is small."""
    with file.open("rb", buffering=0) as stream:
        if size <= places * _SAMPLE_BYTES:
            return os.pread(stream.fileno(), size, start)
        offsets = (start + (size - _SAMPLE_BYTES) * place // (places - 1) for place in range(places))
        return b"".join(os.pread(stream.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
