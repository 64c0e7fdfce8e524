"""`quant_method: compressed-tensors`, as llm-compressor writes it. Each group of modules may have its own format."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import msgspec

from inferd.errors import StartupError
from inferd.weights.formats.base import WeightFormat
from inferd.weights.formats.fp8 import BlockFp8, ChannelFp8, TensorFp8
from inferd.weights.formats.int4 import CompressedInt4
from inferd.weights.formats.nvfp4 import PackedNvfp4
from inferd.weights.schemes.scheme import Scheme, fingerprint
from inferd.weights.schemes.settings import BlockSize, GroupSize, matcher, parse, require
from inferd_kernels.matmul.weights import NVFP4_GROUP

_ALL = "Linear"
_PACKINGS = {
    ("int", 4): ("pack-quantized",),
    ("float", 4): ("nvfp4-pack-quantized",),
    ("float", 8): ("float-quantized", "naive-quantized"),
}


class _Numbers(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[BlockSize, BlockSize] | None = None
    symmetric: bool = True
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Numbers | None = None
    format: str | None = None
    output_activations: Any = None


class _Settings(msgspec.Struct):
    format: str
    config_groups: dict[str, _Group] = {}
    ignore: list[str] | None = None
    quantization_status: str = "compressed"
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: Any = None
    transform_config: Any = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    require(
        settings, "quantization_status", ("compressed", "frozen"), "compressed-tensors that is not stored compressed"
    )
    require(settings, "sparsity_config", (None, {}), "sparsity")
    require(settings, "transform_config", (None, {}), "compressed-tensors with transformed weights")
    # A group without weights rounds only activations, which inferd leaves as they are.
    formats = {
        target: _format(group, group.weights, group.format or settings.format)
        for group in settings.config_groups.values()
        if group.weights
        for target in group.targets
    }
    cache = settings.kv_cache_scheme
    if not formats and not cache:
        raise StartupError("config.json's quantization_config has no config_groups")
    if embedding := next((target for target in formats if re.search("Embedding|embed_tokens", target)), None):
        raise StartupError(f"a quantised embedding is not supported: config.json's targets have {embedding!r:.200}")
    ignored = sorted(settings.ignore or [])
    is_ignored = _named(ignored)
    # As in the library, a name wins over a pattern, and a pattern over a class.
    names = {
        form: [t for t in formats if formats[t] == form and t != _ALL and "re:" not in t] for form in formats.values()
    }
    rules = [(_named(targets), form) for form, targets in names.items()]
    rules += [(_named([target]), formats[target]) for target in sorted(formats) if "re:" in target]

    def declared(name: str, usual: WeightFormat | None = formats.get(_ALL)) -> WeightFormat | None:  # noqa: B008
        return None if is_ignored(name) else next((form for matches, form in rules if matches(name)), usual)

    only_format = next(iter(names)) if len(names) == 1 else None
    if only_format == PackedNvfp4():  # Stored cache keys have this description.
        chosen = replace(Scheme.of(only_format, choice=[sorted(formats), ignored]), declared=declared)
    else:
        chosen = Scheme(f"compressed-tensors {fingerprint(settings)}", declared, only_format)
    has_kv_scales = cache is not None and (cache.type, cache.num_bits, cache.strategy or "tensor") == (
        "float",
        8,
        "tensor",
    )
    return replace(chosen, packs_head=declared("lm_head", None) is not None, has_kv_scales=has_kv_scales)


def _format(group: _Group, weights: _Numbers, packing: str) -> WeightFormat:
    kind = (weights.type, weights.num_bits)
    if packing not in _PACKINGS.get(kind, ()):
        raise StartupError(
            f"compressed-tensors' {weights.num_bits}-bit {weights.type!r:.200} weights in the format {packing!r:.200} "
            "are not supported (only 4-bit integers as W4A16 has them, FP8 and NVFP4)"
        )
    require(group, "output_activations", (None,), "quantising a layer's output")
    # "weight" and "static" order only the calibration, and store the columns where they were.
    require(weights, "actorder", (None, False, "weight", "static"), "activation order (act-order) by group")
    if kind == ("int", 4):
        require(weights, "strategy", ("group", "channel"), "4-bit integers with these scales")
        return CompressedInt4((weights.strategy == "group" and weights.group_size) or -1, weights.symmetric)
    require(weights, "symmetric", (True,), "a zero point on floats")
    if kind == ("float", 4):
        require(weights, "strategy", ("tensor_group",), "4-bit floats other than NVFP4")
        require(weights, "group_size", (NVFP4_GROUP,), "4-bit floats other than NVFP4")
        return PackedNvfp4()
    if weights.strategy == "block" and weights.block_structure:
        return BlockFp8(*weights.block_structure)
    require(weights, "strategy", ("tensor", "channel"), "FP8 with these scales")
    return ChannelFp8() if weights.strategy == "channel" else TensorFp8()


def _named(entries: Iterable[str]) -> Callable[[str], bool]:
    """The library's rule: an entry is a module's whole name, its class, or a pattern after "re:"."""
    return matcher("" if e == _ALL else e[3:] if e.startswith("re:") else re.escape(e) + "$" for e in entries)
