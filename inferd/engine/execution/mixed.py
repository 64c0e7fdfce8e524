"""One forward pass over two batches. They share the reading of the weights, and each keeps its own cache kernels."""

from typing import Any

import torch
from torch import Tensor

from inferd.models.batch import Batch
from inferd_kernels.attention import AttentionStep
from inferd_kernels.gdn import GdnStep, GdnWeights


def mix(first: Batch, second: Batch) -> Batch:
    """The tokens of `first` and then those of `second`, in the cache groups of `first`."""
    early, late = slice(len(first.positions)), slice(len(first.positions), None)
    attention: dict[str, AttentionStep] = {
        name: _MixedAttention((step, early), (second.attention[name], late)) for name, step in first.attention.items()
    }
    gdn = _MixedGdn((first.gdn, early), (second.gdn, late)) if first.gdn and second.gdn else None
    return Batch(torch.cat([first.positions, second.positions]), attention, gdn, first.images)


def _rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


class _MixedAttention(AttentionStep):
    def __init__(self, *parts: tuple[AttentionStep, slice]) -> None:
        self._parts = parts

    def write(
        self,
        layer: int,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        cos_sin: Tensor,
        *norms: Any,
        **named: Any,
    ) -> Tensor:
        rotated = [
            step.write(layer, _rows(q, rows), _rows(k, rows), _rows(v, rows), cos_sin[rows], *norms, **named)
            for step, rows in self._parts
        ]
        return torch.cat(rotated)

    def attend(self, layer: int, q: Tensor, gate: Tensor | None = None) -> Tensor:
        return torch.cat([step.attend(layer, q[rows], _rows(gate, rows)) for step, rows in self._parts])


class _MixedGdn(GdnStep):
    def __init__(self, *parts: tuple[GdnStep, slice]) -> None:
        self._parts = parts

    def forward(self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GdnWeights) -> Tensor:
        outputs = [step.forward(layer, qkv[rows], z[rows], b[rows], a[rows], weights) for step, rows in self._parts]
        return torch.cat(outputs)
