"""The fused operations in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional


def normalised(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """The RMS norm in float32, not yet rounded."""
    if weight is not None:
        weight = weight.float() + offset if offset else weight.float()
    return functional.rms_norm(x.float(), x.shape[-1:], weight, eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    return normalised(x, weight, eps, offset).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, offset), total


def sandwich_norm(
    x: Tensor, residual: Tensor, post_weight: Tensor, next_weight: Tensor | None, eps: float, scale: float
) -> tuple[Tensor, Tensor]:
    total = ((normalised(x, post_weight, eps) + residual) * scale).to(x.dtype)
    return rms_norm(total, next_weight, eps, 0.0), total


def activate_and_multiply(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    gate = gate.float()
    active = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return active.mul_(up).to(up.dtype)


def gated_rms_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float, sigmoid_gate: bool, out: Tensor) -> None:
    gate = z.float().sigmoid() if sigmoid_gate else functional.silu(z.float())
    out.copy_((normalised(x, weight, eps) * gate).flatten(1))


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return logits.copy_((logits.float() / cap).tanh_().mul_(cap))


def rope_table(positions: Tensor, inverse_frequencies: Tensor) -> Tensor:
    angles = positions.float()[:, None] * inverse_frequencies.float()
    return torch.stack((angles.cos(), angles.sin()), dim=1)
