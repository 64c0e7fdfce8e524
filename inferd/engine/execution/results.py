"""A step's result on its way from the device."""

import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from inferd.engine.commands import StepResult
from inferd.engine.messages import Logprobs

Result = TypeVar("Result")
Report = tuple[dict[str, torch.Tensor], Callable[[dict[str, list]], Result]]
"""What a `Pending` is made of."""


class Pending(Generic[Result]):
    """Copies tensors to the host behind the step, and reads them once they are there."""

    def __init__(self, tensors: dict[str, torch.Tensor], read: Callable[[dict[str, list]], Result]) -> None:
        self.read = read
        self._tensors = {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
        self.event: torch.cuda.Event | None = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def is_done(self) -> bool:
        return self.event is None or self.event.query()

    def result(self) -> Result:
        if self.event is not None:
            self.event.synchronize()
        return self.read({name: tensor.tolist() for name, tensor in self._tensors.items()})


class Stopwatch:
    """Started just before a step is launched, it measures from when the device gets to that step."""

    def __init__(self, device: torch.device) -> None:
        self._started_s = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def time(self, pending: Pending[StepResult]) -> Pending[StepResult]:
        """Has the result of a step that was just launched say how long it took."""
        read, end, launch_s = pending.read, pending.event, time.perf_counter() - self._started_s

        def timed(values: dict[str, list]) -> StepResult:
            result = read(values)
            result.seconds = self._event.elapsed_time(end) / 1e3 if self._event and end else launch_s
            return result

        pending.read = timed
        return pending


def logprob_tensors(name: str, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Names what `top_logprobs` returns, for `read_logprobs`."""
    return {f"{name}{index}": tensor for index, tensor in enumerate(tensors)}


def read_logprobs(name: str, values: dict[str, list]) -> list[Logprobs]:
    return [Logprobs(*row) for row in zip(*(values.get(f"{name}{index}", []) for index in range(3)), strict=True)]
