"""One forward pass over two batches. They share the reading of the weights, and each keeps its own cache kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inferd.models.batch import Batch, CacheWork


def mix(first: Batch, second: Batch) -> Batch:
    """The tokens of `first` and then those of `second`."""
    parts = (first, slice(len(first.positions))), (second, slice(len(first.positions), None))
    return _Mixed(torch.cat([first.positions, second.positions]), {}, images=first.images, parts=parts)


def rows_of(tensors: tuple[Tensor | None, ...], rows: slice) -> tuple[Tensor | None, ...]:
    return tuple([None if tensor is None else tensor[rows] for tensor in tensors])


@dataclass(frozen=True, kw_only=True)
class _Mixed(Batch):
    parts: tuple[tuple[Batch, slice], ...]

    def on_cache(self, work: CacheWork, *tensors: Tensor | None) -> None:
        for batch, rows in self.parts:
            work(batch, *rows_of(tensors, rows))
