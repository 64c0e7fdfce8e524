"""The interface of a weight format: how the tensors that store a matrix become a weight that the kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from inferd.weights.tensors import Tensors


@dataclass(frozen=True)
class Matrix:
    """A projection W[outputs, inputs] of the whole model, and the part of it that this rank holds."""

    name: str
    """The module's name in the checkpoint, without ".weight"."""
    outputs: int
    inputs: int
    rows: tuple[range, ...]
    """This rank's outputs, concatenated."""
    columns: range
    """This rank's inputs."""
    experts: int = 0
    """If not 0, `name` holds "{}" for an expert's number, and the weight is the stack of all experts."""
    quantizable: bool = True
    """False for routers, gates and the like, which are taken to be dense until a checkpoint shows otherwise."""

    @property
    def local_outputs(self) -> int:
        return sum(map(len, self.rows))

    @property
    def dummy_std(self) -> float:
        """The spread of dummy values at which the product keeps its input's size."""
        return self.inputs**-0.5


class WeightFormat(Protocol):
    """Each method takes matrices with the same inputs, which become one weight with their outputs concatenated."""

    def load(self, tensors: Tensors, matrices: Sequence[Matrix], dtype: torch.dtype) -> Any: ...

    def size_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> int:
        """Exactly what `load`'s result holds. Raises StartupError for a shard that the format cannot cut."""

    def scratch_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype, tokens: int) -> int:
        """The most that a product with this weight allocates beside its input and output."""
