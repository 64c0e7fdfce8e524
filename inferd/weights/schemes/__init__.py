"""Quantisation methods, one a file: each reads its own kind of config and says which format a matrix is in."""

from dataclasses import replace
from typing import Any

from inferd.errors import StartupError
from inferd.weights.formats.dense import DenseFormat
from inferd.weights.formats.fp8 import Fp8AtLoad
from inferd.weights.schemes import auto_round, awq, compressed_tensors, fp8, gptq, modelopt
from inferd.weights.schemes.scheme import Scheme

# Each method's names. vLLM also names its kernels in --quantization, and users bring their command lines along.
_METHODS = {
    ("fp8",): fp8.scheme,
    ("compressed-tensors",): compressed_tensors.scheme,
    ("modelopt", "modelopt_fp4", "modelopt_mixed"): modelopt.scheme,
    ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16"): gptq.scheme,
    ("awq", "awq_marlin", "auto_awq", "moe_wna16"): awq.scheme,
    ("auto-round", "auto_round", "intel/auto-round", "inc"): auto_round.scheme,
}


def select_scheme(quantization_config: dict[str, Any] | None, quantization: str | None) -> Scheme:
    """The scheme for config.json's `quantization_config` and the `--quantization` flag."""
    if quantization:
        _names_of(quantization := quantization.lower(), "--quantization")
    if not quantization_config:
        if quantization and quantization != "fp8":
            raise StartupError(
                f"--quantization {quantization} needs a checkpoint in that format, and this one is not quantised; "
                "only fp8 can be made while loading"
            )
        return replace(Scheme.of(Fp8AtLoad()), is_made_at_load=True) if quantization else Scheme.of(DenseFormat())
    names = _names_of(quantization_config.get("quant_method"), "config.json's quant_method")
    if quantization and quantization not in names:
        raise StartupError(
            f"--quantization {quantization} contradicts the checkpoint, which is {names[0]}; drop the flag"
        )
    return _METHODS[names](quantization_config)


def _names_of(method: object, origin: str) -> tuple[str, ...]:
    for names in _METHODS:
        if str(method).lower() in names:
            return names
    supported = ", ".join(names[0] for names in _METHODS)
    raise StartupError(f"{origin} {method!r:.200} is not supported; inferd runs {supported}")
