"""Products of activations with dense or packed weights."""

from torch import Tensor

from inferd_kernels.matmul import plain
from inferd_kernels.matmul.plain import Activation
from inferd_kernels.matmul.weights import AsymmetricInt4, Dense, Fp8, Int4, Int8, Nvfp4, Weight

__all__ = [
    "WARM_UP_ROWS",
    "Activation",
    "AsymmetricInt4",
    "Dense",
    "Fp8",
    "Int4",
    "Int8",
    "Nvfp4",
    "Weight",
    "gated_linear",
    "linear",
]

WARM_UP_ROWS = (1, 2, 5, 9, 17, 33, 65)
"""Running these row counts and the largest compiles every kernel that any row count needs."""


def linear(x: Tensor, weight: Weight) -> Tensor:
    """`x [rows, inputs]` times the transposed weight: `[rows, outputs]`."""
    return _on_gpu(x, weight, None) if x.is_cuda else plain.linear(x, weight)


def gated_linear(x: Tensor, gate_up: Weight, activation: Activation) -> Tensor:
    """`activation(gate) * up`, where the gate is the first half of the weight's outputs: `[rows, outputs / 2]`."""
    return _on_gpu(x, gate_up, activation) if x.is_cuda else plain.gated_linear(x, gate_up, activation)


def _on_gpu(x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
    from inferd_kernels.matmul.kernel import product  # The CPU path must work without Triton.

    return product(x if x.stride(1) == 1 else x.contiguous(), weight, activation)
