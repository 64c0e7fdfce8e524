"""A step's result on its way from the device."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from inferd.engine.messages import Logprobs

Result = TypeVar("Result")
Report = tuple[dict[str, torch.Tensor], Callable[[dict[str, list]], Result]]
"""What a `Pending` is made of."""


class Pending(Generic[Result]):
    """Copies tensors to the host behind the step, and reads them once they are there."""

    def __init__(self, tensors: dict[str, torch.Tensor], read: Callable[[dict[str, list]], Result]) -> None:
        self._read = read
        self._tensors = {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
        self.event: torch.cuda.Event | None = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            self.event = torch.cuda.Event()
            self.event.record()

    def is_done(self) -> bool:
        return self.event is None or self.event.query()

    def result(self) -> Result:
        if self.event is not None:
            self.event.synchronize()
        return self._read({name: tensor.tolist() for name, tensor in self._tensors.items()})


def logprob_tensors(name: str, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Names what `top_logprobs` returns, for `read_logprobs`."""
    return {f"{name}{index}": tensor for index, tensor in enumerate(tensors)}


def read_logprobs(name: str, values: dict[str, list]) -> list[Logprobs]:
    return [Logprobs(*row) for row in zip(*(values.get(f"{name}{index}", []) for index in range(3)), strict=True)]
