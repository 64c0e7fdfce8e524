"""Weight formats, one a file, and the choice between them."""

from dataclasses import replace
from typing import Any

from inferd.errors import StartupError
from inferd.weights.formats import fp8, gptq, nvfp4
from inferd.weights.formats.dense import DenseFormat
from inferd.weights.formats.scheme import Scheme

_METHODS = {"fp8": fp8.scheme, "gptq": gptq.scheme, "compressed-tensors": nvfp4.scheme}
# vLLM names its GPTQ kernels in this flag, and users bring their command lines along.
_OTHER_NAMES = {"gptq_marlin": "gptq", "moe_wna16": "gptq"}
_SUPPORTED = "inferd runs block FP8 (fp8), GPTQ-Int4 (gptq, gptq_marlin) and NVFP4 (compressed-tensors)"


def select_scheme(quantization_config: dict[str, Any] | None, quantization: str | None) -> Scheme:
    """The scheme for config.json's `quantization_config` and the `--quantization` flag."""
    asked = quantization and _method(quantization, "--quantization")
    if not quantization_config:
        if asked and asked != "fp8":
            raise StartupError(
                f"--quantization {quantization} needs a checkpoint in that format, and this one is not quantised; "
                "only fp8 can be made while loading"
            )
        return replace(Scheme.of(fp8.Fp8AtLoad()), is_made_at_load=True) if asked else Scheme.of(DenseFormat())
    stored = _method(quantization_config.get("quant_method"), "config.json's quant_method")
    if asked and asked != stored:
        raise StartupError(
            f"--quantization {quantization} contradicts the checkpoint, which is {stored}; drop the flag"
        )
    return _METHODS[stored](quantization_config)


def _method(name: object, origin: str) -> str:
    method = _OTHER_NAMES.get(str(name).lower(), str(name).lower())
    if method not in _METHODS:
        raise StartupError(f"{origin} {name!r:.200} is not supported; {_SUPPORTED}")
    return method
