"""A model's trunk over any chunks and riders, as CUDA graphs with the layers' work on the cache between them.

A model with experts launches a thousand kernels in a step, and Python takes longer over that than the GPU does. Most
of them depend only on the number of tokens. The few that depend on the sequences are launched as ever.
"""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor

from inferd.engine.execution.graphs import GraphPool, borrowed
from inferd.engine.execution.mixed import rows_of
from inferd.models.batch import Batch, CacheWork, Trunk
from inferd.models.family import Model


@dataclass(frozen=True, kw_only=True)
class _Diverted(Batch):
    """Hands each layer's work on the cache to `divert`, in place of doing it."""

    divert: CacheWork

    def on_cache(self, work: CacheWork, *tensors: Tensor | None) -> None:
        self.divert(work, *tensors)


class PiecewiseTrunk:
    """A batch is padded to `size`. The padding's rows never reach the cache or another row, so they may hold NaN."""

    def __init__(self, model: Model, size: int, device: torch.device, pool: GraphPool) -> None:
        self._tokens, self._positions = (torch.zeros(size, dtype=torch.int32, device=device) for _ in range(2))
        self._cache_work: list[tuple[CacheWork, tuple[Tensor | None, ...]]] = []
        with contextlib.ExitStack() as capture:
            self._graphs = [capture.enter_context(pool.capture())]

            def cut(work: CacheWork, *tensors: Tensor | None) -> None:
                capture.close()
                self._cache_work.append((work, _all_borrowed(tensors)))
                self._graphs.append(capture.enter_context(pool.capture()))

            trunk = model.trunk(self._tokens, _Diverted(self._positions, {}, divert=cut))
        self._trunk = _all_borrowed(trunk)

    def __call__(self, tokens: Tensor, batch: Batch) -> Trunk:
        """As `Model.trunk`, for a batch without images. The result is good until the next graph runs."""
        rows = slice(len(tokens))
        self._tokens[rows], self._positions[rows] = tokens, batch.positions
        for graph, (work, tensors) in zip(self._graphs, self._cache_work, strict=False):
            graph.replay()
            batch.on_cache(work, *rows_of(tensors, rows))
        self._graphs[-1].replay()
        return rows_of(self._trunk, rows)


def _all_borrowed(tensors: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else borrowed(tensor) for tensor in tensors)
