"""`quant_method: compressed-tensors`, as llm-compressor writes it. Each group of modules may have its own format."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from inferd.errors import StartupError
from inferd.weights.formats.base import WeightFormat
from inferd.weights.formats.fp8 import BlockFp8, ChannelFp8, TensorFp8
from inferd.weights.formats.integers import CompressedIntegers
from inferd.weights.formats.nvfp4 import PackedNvfp4
from inferd.weights.names import canonical
from inferd.weights.schemes.scheme import Scheme, fingerprint
from inferd.weights.schemes.settings import BlockSize, GroupSize, is_fp8_by_tensor, matcher, parse, require
from inferd_kernels.matmul.weights import NVFP4_GROUP

_ALL = "Linear"
_PACKINGS = {
    ("int", 4): ("pack-quantized",),
    ("int", 8): ("pack-quantized",),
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
    kv_cache_scheme: dict[str, Any] | None = None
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
    by_name = {canonical(target): form for target, form in formats.items()}
    by_pattern = [(_named([target]), formats[target]) for target in sorted(formats) if target.startswith("re:")]

    def targeted(name: str) -> WeightFormat | None:
        return by_name.get(canonical(name)) or next((form for matches, form in by_pattern if matches(name)), None)

    distinct = set(formats.values())
    if distinct == {PackedNvfp4()}:  # Stored cache keys have this description.
        description = f"PackedNvfp4() {fingerprint([sorted(formats), ignored])}"
    else:
        description = f"compressed-tensors {fingerprint(settings)}"
    return Scheme(
        description,
        lambda name: None if is_ignored(name) else targeted(name) or formats.get(_ALL),
        only_format=distinct.pop() if len(distinct) == 1 else None,
        packs_head=targeted("lm_head") is not None and not is_ignored("lm_head"),
        has_kv_scales=is_fp8_by_tensor(cache),
    )


def _format(group: _Group, weights: _Numbers, packing: str) -> WeightFormat:
    kind = (weights.type, weights.num_bits)
    if packing not in _PACKINGS.get(kind, ()):
        raise StartupError(
            f"compressed-tensors' {weights.num_bits}-bit {weights.type!r:.200} weights in the format {packing!r:.200} "
            "are not supported (only W4A16, W8A16, FP8 and NVFP4)"
        )
    require(group, "output_activations", (None,), "quantising a layer's output")
    # "weight" and "static" order only the calibration, and store the columns where they were.
    require(weights, "actorder", (None, False, "weight", "static"), "activation order (act-order) by group")
    if weights.type == "int":
        require(weights, "strategy", ("group", "channel"), "integers with these scales")
        group_size = weights.group_size if weights.strategy == "group" else None
        return CompressedIntegers(weights.num_bits, group_size or -1, weights.symmetric)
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
