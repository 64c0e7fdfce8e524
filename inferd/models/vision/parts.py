"""What the towers are made of. Patches are ordered by token, so that those of one token are neighbours."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from inferd.models.builder import Builder
from inferd.weights.tensors import Stored, normal

PIECE_PATCHES = 8192
"""What concerns one patch alone is computed for so many at a time, which bounds its memory."""
# cuDNN would build a plan for each size of image.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def parameter(builder: Builder, name: str, *shape: int, std: float = 0.1, mean: float = 0.0) -> Tensor:
    """`std` and `mean` are those of dummy values."""
    return builder.tensor(Stored(name, shape, builder.dtype, normal(std, mean)))


class Linear:
    def __init__(self, builder: Builder, name: str, outputs: int, *inputs: int, bias: bool = True) -> None:
        """Several `inputs` are the axes of a convolution's kernel, which covers a whole patch."""
        self._weight = parameter(builder, f"{name}.weight", outputs, *inputs, std=math.prod(inputs) ** -0.5)
        self._bias = parameter(builder, f"{name}.bias", outputs) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight.flatten(1), self._bias)


class LayerNorm:
    def __init__(self, builder: Builder, name: str, width: int, eps: float) -> None:
        self._weight = parameter(builder, f"{name}.weight", width, mean=1)
        self._bias, self._eps = parameter(builder, f"{name}.bias", width), eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self._weight, self._bias, self._eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def squares(grid: Tensor, side: int) -> Tensor:
    """Views [height, width, ...] as [height / side, width / side, side, side, ...]."""
    return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)


def by_token(grid: Tensor, side: int) -> Tensor:
    """From a grid of patches to a list, for tokens of `side` patches each way."""
    return squares(grid, side).flatten(0, 3)


def places(height: int, width: int, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each patch's row and column."""
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    return by_token(rows[:, None].expand(-1, width), side), by_token(columns.expand(height, -1), side)


def rope_theta(parameters: dict[str, Any] | None, default: float) -> float:
    """Raises ValueError for any rope but the plain one on two axes."""
    settings = parameters or {}
    theta = settings.get("rope_theta", default)
    if settings.get("rope_type", "default") not in ("default", "axial") or not isinstance(theta, int | float):
        raise ValueError("its rope must be the default one")
    return theta


class AxialRope:
    """Half of a head's pairs turn with each of a patch's two coordinates."""

    def __init__(self, first: Tensor, second: Tensor, head_dim: int, theta: float, groups: int) -> None:
        """A head has `groups` runs of dimensions, each of which pairs its first half with its second."""
        frequencies = 1 / theta ** (torch.arange(0, head_dim // 2, 2, device=first.device) / (head_dim // 2))
        angles = (torch.stack([first, second], 1)[:, :, None] * frequencies).view(len(first), 1, groups, -1)
        self._cos, self._sin = angles.cos(), angles.sin()

    def rotate(self, x: Tensor, piece: slice) -> None:
        """Turns the heads [patches, heads, D] of some patches in place."""
        cos, sin = self._cos[piece], self._sin[piece]
        low, high = x.unflatten(2, (cos.shape[2], 2, -1)).unbind(3)
        turned = (low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)
        low.copy_(turned[0])
        high.copy_(turned[1])


def pieces(patches: int) -> list[slice]:
    return [slice(start, start + PIECE_PATCHES) for start in range(0, patches, PIECE_PATCHES)]


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Every patch sees all. From [patches, heads, D] to [patches, heads * D]."""
    with sdpa_kernel(_BACKENDS):
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, scale=scale)[0].transpose(0, 1).flatten(1)
