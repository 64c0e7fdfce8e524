"""`quant_method: fp8`, as transformers and vLLM write it: one scale for each block, or for the whole matrix."""

from dataclasses import replace
from typing import Any

import msgspec

from inferd.weights.formats.fp8 import BlockFp8, TensorFp8
from inferd.weights.schemes.scheme import Scheme
from inferd.weights.schemes.settings import BlockSize, listed, parse, require


class _Settings(msgspec.Struct):
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[BlockSize, BlockSize] | None = None
    scale_fmt: str | None = None
    kv_cache_scheme: Any = None
    modules_to_convert: Any = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    require(settings, "fmt", ("e4m3",), "FP8 other than E4M3")
    require(settings, "activation_scheme", ("dynamic", "static"), "FP8 with other activations than dynamic or static")
    require(settings, "scale_fmt", (None, "float"), "FP8 with power-of-two scales")
    require(settings, "modules_to_convert", (None, []), "FP8 outside the linear layers")
    form = BlockFp8(*settings.weight_block_size) if settings.weight_block_size else TensorFp8()
    skipped = sorted({*(settings.modules_to_not_convert or []), *(settings.ignored_layers or [])})
    is_skipped = listed(skipped)
    chosen = Scheme.of(form, lambda name: not is_skipped(name), skipped)
    return replace(chosen, has_kv_scales=settings.kv_cache_scheme == "static")
