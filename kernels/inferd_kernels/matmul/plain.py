"""The matmuls in plain PyTorch: the CPU path, and the reference for the kernels."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from inferd_kernels.matmul.weights import Weight

Activation = Literal["silu", "gelu_tanh"]


def linear(x: Tensor, weight: Weight) -> Tensor:
    return F.linear(x, weight.dequantise(x.dtype))


def gated_linear(x: Tensor, gate_up: Weight, activation: Activation) -> Tensor:
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
