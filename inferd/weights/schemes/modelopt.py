"""NVIDIA's ModelOpt: one algorithm for all modules that are not excluded, or one for each that is listed."""

import fnmatch
from dataclasses import replace
from typing import Any

import msgspec

from inferd.weights.formats.base import WeightFormat
from inferd.weights.formats.fp8 import BlockFp8, ChannelFp8, TensorFp8
from inferd.weights.formats.nvfp4 import ModelOptNvfp4
from inferd.weights.names import canonical, part_of
from inferd.weights.schemes.scheme import Scheme, fingerprint
from inferd.weights.schemes.settings import is_fp8_by_tensor, matcher, parse, require
from inferd_kernels.matmul.weights import NVFP4_GROUP

# Algorithms that differ only in how they round activations store the same weights.
_FORMATS: dict[str, WeightFormat] = {
    "FP8": TensorFp8(),
    "W8A16_FP8": TensorFp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": ChannelFp8(),
    "FP8_PB_WO": BlockFp8(),
    "NVFP4": ModelOptNvfp4(),
    "W4A16_NVFP4": ModelOptNvfp4(),
}


class _Algorithm(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _Settings(_Algorithm):
    """hf_quant_config.json and config.json each have their own names for the last two pairs."""

    quantized_layers: dict[str, _Algorithm] = {}
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: str | dict[str, Any] | None = None


def scheme(config: dict[str, Any]) -> Scheme:
    source = "hf_quant_config.json, or without it config.json's quantization_config,"
    settings = parse(config.get("quantization", config), _Settings, source)
    cache = settings.kv_cache_quant_algo or settings.kv_cache_scheme
    has_kv_scales = is_fp8_by_tensor(cache) if isinstance(cache, dict) else cache == "FP8"
    if settings.quant_algo is None and cache:  # Only the cache was calibrated.
        return Scheme("ModelOpt", lambda name: None, has_kv_scales=has_kv_scales)
    if settings.quant_algo != "MIXED_PRECISION":
        excluded = sorted(settings.exclude_modules or settings.ignore or [])
        is_excluded = matcher(fnmatch.translate(wildcard + tail) for wildcard in excluded for tail in ("", ".*"))
        chosen = Scheme.of(_format(settings), lambda name: not is_excluded(name), excluded)
        return replace(chosen, has_kv_scales=has_kv_scales)

    layers = sorted(settings.quantized_layers.items())
    formats = {canonical(name): _format(layer) for name, layer in layers if part_of(name) != "other"}

    def declared(name: str) -> WeightFormat | None:
        # All experts of a layer are listed under their parent.
        return formats.get(canonical(name)) or formats.get(canonical(name).partition(".experts.")[0] + ".experts")

    description = f"ModelOpt {fingerprint(repr(formats))}"
    return Scheme(description, declared, packs_head="lm_head" in formats, has_kv_scales=has_kv_scales)


def _format(algorithm: _Algorithm) -> WeightFormat:
    algorithm = _Algorithm(str(algorithm.quant_algo).upper(), algorithm.group_size)
    require(algorithm, "quant_algo", tuple(_FORMATS), "ModelOpt with this algorithm")
    form = _FORMATS[str(algorithm.quant_algo)]
    if form == ModelOptNvfp4():
        require(algorithm, "group_size", (None, NVFP4_GROUP), "NVFP4 in other groups than 16")
    return form
