"""The interface through which models and weight formats get tensors, from a checkpoint or made up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

Fill = Callable[[torch.Tensor, torch.Generator], object]
"""Writes a dummy tensor's values in place."""


def normal(std: float, mean: float = 0.0) -> Fill:
    return lambda tensor, generator: tensor.normal_(mean, std, generator=generator)


def uniform(low: float, high: float) -> Fill:
    return lambda tensor, generator: tensor.uniform_(low, high, generator=generator)


@dataclass(frozen=True)
class Stored:
    """A tensor as a checkpoint holds it, and the part of it that this rank wants."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """float32, float16 and bfloat16 are converted to one another. Any other type must be the stored one."""
    fill: Fill
    rows: Sequence[range] | None = None
    """Ranges of the first axis, which are concatenated. None takes all."""
    columns: range | None = None
    """A range of the second axis of a matrix. None takes all."""
    experts: int = 0
    """If not 0, `name` holds "{}" for an expert's number, and the result has a leading axis of this length."""

    @property
    def local_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.rows is not None:
            shape[0] = sum(map(len, self.rows))
        if self.columns is not None:
            shape[1] = len(self.columns)
        return (self.experts, *shape) if self.experts else tuple(shape)


class Tensors(Protocol):
    device: torch.device

    def read(self, stored: Stored, out: torch.Tensor | None = None) -> torch.Tensor:
        """Fills `out`, or else a new contiguous tensor. Raises StartupError if it is missing or not as described."""

    def has(self, name: str) -> bool:
        """Whether a tensor that writers may leave out is stored; for experts, the first one's. Dummies have none."""

    def pass_over(self, module: str, copy_of: str | None = None) -> None:
        """Says that a module's tensors have no use: in any case, or provided that they repeat another module's."""

    def digest(self) -> str:
        """What identifies the content of all tensors. Every rank calls this once, after its last read."""
