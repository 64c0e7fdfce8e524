"""One rank's place in tensor parallelism: which slices it holds, and how partial results are joined."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from inferd.errors import StartupError
from inferd.models.cache_groups import heads_of_rank


@dataclass(frozen=True)
class Shard:
    """The collectives use torch.distributed's default group, which a single rank does not need."""

    rank: int = 0
    size: int = 1

    def part(self, count: int, what: str) -> range:
        """This rank's equal share of `count` things."""
        if count % self.size:
            raise StartupError(f"{count} {what} cannot be divided among {self.size} ranks")
        return heads_of_rank(count, self.rank, self.size)

    def kv_heads(self, count: int) -> range:
        """Like `part`, but fewer heads than ranks are replicated."""
        if self.size % count == 0:
            return heads_of_rank(count, self.rank, self.size)
        return self.part(count, "KV heads")

    def all_reduce(self, partial: torch.Tensor) -> torch.Tensor:
        """Sums over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(partial)
        return partial

    def all_gather(self, columns: torch.Tensor) -> torch.Tensor:
        """Joins every rank's [N, C] into [N, size * C]."""
        if self.size == 1:
            return columns
        parts = [torch.empty_like(columns) for _ in range(self.size)]
        dist.all_gather(parts, columns)
        return torch.cat(parts, dim=1)

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
