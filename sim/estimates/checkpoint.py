"""Reads a model's config, and works out the precision of each part of its weights."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from ...events.extras import from_extra
from ..inputs import InputError, read_settings
from .architecture import Architecture
from .families import architecture_of

Weights = Literal["bf16", "fp8", "fp4", "int4"]
Kv = Literal["bf16", "fp8"]

_BITS: dict[Weights, float] = {"bf16": 16, "fp8": 8, "fp4": 4.5, "int4": 4.5}
"""The bits that a weight takes, with its share of the scales."""
_MXFP4_BITS = 4.25
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ALGORITHMS: dict[str, Weights] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "fp8_pb_wo", "fp8_per_channel_per_token"), "fp8"),
    **dict.fromkeys(("nvfp4", "mxfp4"), "fp4"),
    **dict.fromkeys(("w4a16_awq", "w4a8_awq"), "int4"),
}


class Format(NamedTuple):
    """How one part of the weights is stored."""

    name: Weights
    bits: float


BF16 = Format("bf16", 16)


class Precision(NamedTuple):
    """The format of each part of a model's weights."""

    mixing: Format
    """That of attention and recurrent layers."""
    dense: Format
    experts: Format
    """That of routed experts. It names the whole checkpoint, even one that has none."""


class _Scheme(Struct):
    num_bits: int
    type: str = "int"


class _SchemeGroup(Struct):
    weights: _Scheme | None = None


class _Quantization(Struct):
    """The fields with which the common tools describe a quantized checkpoint."""

    quant_method: str | None = None
    quant_algo: str | None = None
    bits: Annotated[int, msgspec.Meta(ge=1, le=32)] | None = None
    config_groups: dict[str, _SchemeGroup] = {}
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    modules_to_not_convert: list[str] | None = None

    def format(self) -> Format:
        """Return the format of the quantized weights. Raises `ValueError` if it is not understood."""
        method = (self.quant_algo or self.quant_method or "").lower()
        if method in _ALGORITHMS:
            return Format(name := _ALGORITHMS[method], _MXFP4_BITS if method == "mxfp4" else _BITS[name])
        schemes = {(g.weights.num_bits, g.weights.type) for g in self.config_groups.values() if g.weights}
        bits, kind = schemes.pop() if len(schemes) == 1 else (self.bits, "int")
        if bits in (8, 16):
            return BF16 if bits == 16 else Format("fp8", 8)
        if bits == 4:
            return Format(name := "fp4" if kind == "float" else "int4", _BITS[name])
        raise ValueError(f"its weights are quantized as {method[:60]!r}, which is not known: set weights in [model]")

    def leaves_out(self, pattern: str) -> bool:
        modules = (*(self.ignore or ()), *(self.exclude_modules or ()), *(self.modules_to_not_convert or ()))
        return any(re.search(pattern, module) for module in modules)


class _QuantizationFile(Struct):
    quantization: _Quantization


class Checkpoint(NamedTuple):
    """A model, and the precision in which it is served."""

    architecture: Architecture
    precision: Precision


def locate_config(name: str, folder: Path) -> Path:
    """Return the `config.json` that `name` stands for: a file, a model's folder, or a model on Hugging Face.

    A relative path counts from `folder`. Raises `ValueError` if there is no such config.
    """
    path = folder / Path(name).expanduser()
    if not path.exists() and _HUB_NAME.fullmatch(name) and path.suffix != ".json":
        return _download_config(name)
    if not (path := path / "config.json" if path.is_dir() else path).exists():
        raise ValueError(f"there is no file {path}: download the model's config.json")
    return path


def read_checkpoint(path: Path, weights: Weights | None = None) -> Checkpoint:
    """Read a `config.json`, and any `hf_quant_config.json` beside it. `weights` replaces the precision that they give.

    Raises:
        InputError: Something in them is not understood. The message names it.
    """
    text = read_settings(path)
    try:
        fields = msgspec.convert(json.loads(text), dict[str, Any])  # Unlike msgspec, json accepts `Infinity`.
        fields |= msgspec.convert(fields.get("text_config") or {}, dict[str, Any])
        architecture = architecture_of(fields)
        return Checkpoint(architecture, _precision(_read_quantization(path, fields), architecture, weights))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(path, None, f"this model has no estimate: {error}") from None


def own_weights(path: Path) -> Weights | None:
    """Return the precision in which a checkpoint is stored, or None if that is not understood."""
    try:
        return read_checkpoint(path).precision.experts.name
    except InputError:
        return None


def _read_quantization(path: Path, fields: dict[str, Any]) -> _Quantization | None:
    if (beside := path.with_name("hf_quant_config.json")).exists():
        return msgspec.json.decode(read_settings(beside), type=_QuantizationFile).quantization
    return msgspec.convert(fields.get("quantization_config"), _Quantization | None, strict=False)


def _precision(quantization: _Quantization | None, model: Architecture, weights: Weights | None) -> Precision:
    try:
        own = quantization.format() if quantization else BF16
    except ValueError:
        if weights is None:
            raise
        own = None
    if quantization and own and weights in (None, own.name):
        mixing = BF16 if quantization.leaves_out(r"(self|linear)_attn(?!.*(norm|conv|in_proj_[ab]))") else own
        return Precision(mixing, BF16 if quantization.leaves_out(r"shared_expert(?!_gate)") else own, own)
    chosen = Format(weights or "bf16", _BITS[weights or "bf16"])
    # Checkpoints with 4-bit experts mostly keep their attention at 16 bits.
    return Precision(BF16 if model.experts.layers and chosen.bits < 8 else chosen, chosen, chosen)


def _download_config(name: str) -> Path:
    with from_extra("plan", "a model's name on Hugging Face"):
        import huggingface_hub
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "hf_quant_config.json"])  # pyright: ignore[reportUnknownMemberType]
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is no file, and Hugging Face did not give its config.json: {reason}") from None
    return Path(folder, "config.json")
