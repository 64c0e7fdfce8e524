"""`quant_method: awq`, as AutoAWQ writes it. Many checkpoints with AWQ in their name are compressed-tensors."""

from dataclasses import replace
from typing import Any

import msgspec

from inferd.errors import StartupError
from inferd.weights.formats.integers import AwqIntegers
from inferd.weights.names import spellings
from inferd.weights.schemes.scheme import Scheme
from inferd.weights.schemes.settings import GroupSize, parse, require


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: GroupSize = 128
    zero_point: bool = True
    version: str = "gemm"
    format: str = "gemm"
    backend: str | None = None
    lm_head: bool = False
    modules_to_not_convert: list[str] | None = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    for field in ("version", "format"):
        require(settings, field, ("gemm", "GEMM"), "AWQ packed for another kernel than GEMM")
    if settings.backend == "llm-awq":
        raise StartupError("AWQ in llm-awq's own packing is not supported: see backend in config.json")
    skipped = sorted(settings.modules_to_not_convert or [])
    form = AwqIntegers(settings.bits, settings.group_size, symmetric=not settings.zero_point)
    # AutoAWQ leaves out every module whose name contains an entry.
    chosen = Scheme.of(
        form, lambda name: not any(entry in one for entry in skipped for one in spellings(name)), skipped
    )
    return replace(chosen, packs_head=settings.lm_head)
