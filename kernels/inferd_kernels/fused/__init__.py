"""The small operations between a model's matmuls: one launch each, computed in float32 and rounded once."""

import functools
from types import ModuleType
from typing import Literal

from torch import Tensor

from inferd_kernels.fused import plain

__all__ = [
    "activate_and_multiply",
    "add_rms_norm",
    "gated_activation",
    "gated_rms_norm",
    "rms_norm",
    "rope_table",
    "sandwich_norm",
    "soft_cap",
]

Activation = Literal["silu", "gelu_tanh"]


@functools.cache
def _version(on_gpu: bool) -> ModuleType:
    if not on_gpu:
        return plain
    from inferd_kernels.fused import kernels  # Imports Triton, which a CPU install lacks.

    return kernels


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """Normalises the last axis and multiplies it by `weight + offset`, if there is a weight."""
    return _version(x.is_cuda).rms_norm(x, weight, eps, offset)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. Both are [T, H], and neither input changes."""
    return _version(x.is_cuda).add_rms_norm(x, residual, weight, eps, offset)


def sandwich_norm(
    x: Tensor, residual: Tensor, post_weight: Tensor, next_weight: Tensor | None, eps: float, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `(residual + norm(x) * post_weight) * scale`, times `next_weight`, and that sum."""
    return _version(x.is_cuda).sandwich_norm(x, residual, post_weight, next_weight, eps, scale)


def activate_and_multiply(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up, both [T, I] with any row stride."""
    return _version(gate.is_cuda).activate_and_multiply(gate, up, activation)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up, from [T, 2I] with the gate first to [T, I]."""
    gate, up = gate_up.chunk(2, dim=1)
    return activate_and_multiply(gate, up, activation)


def gated_rms_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float, sigmoid_gate: bool, out: Tensor) -> None:
    """norm(x) * weight * silu(z), or sigmoid(z), for each head, from [T, H, D] into the contiguous [T, H * D]."""
    _version(x.is_cuda).gated_rms_norm(x, z, weight, eps, sigmoid_gate, out)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """Turns `logits` [N, V] into cap * tanh(logits / cap) in place, and returns them."""
    return _version(logits.is_cuda).soft_cap(logits, cap)


def rope_table(positions: Tensor, inverse_frequencies: Tensor) -> Tensor:
    """The cosines and sines of each position's angles, as float32 [T, 2, frequencies]."""
    return _version(positions.is_cuda).rope_table(positions, inverse_frequencies)
