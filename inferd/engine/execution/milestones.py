"""Marks within a long step on the GPU, by which it can be told from one that hangs."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from inferd_kernels.attention import AttentionStep

MARKED_TOKENS = 1024
"""A step with fewer tokens takes seconds at most."""
_KEPT_EVENTS = 1024


class Milestones:
    def __init__(self) -> None:
        self._events: deque[torch.cuda.Event] = deque(maxlen=_KEPT_EVENTS)

    def after_each_layer(self, step: AttentionStep) -> AttentionStep:
        return _Marked(step, self._events)

    def any_passed(self) -> bool:
        """Whether the GPU has passed a mark since the last call. One other thread may call this."""
        passed = False
        while self._events and self._events[0].query():
            self._events.popleft()
            passed = True
        return passed


class _Marked(AttentionStep):
    def __init__(self, step: AttentionStep, events: deque[torch.cuda.Event]) -> None:
        self._step = step
        self._events = events

    def write(self, *arguments: Any, **named: Any) -> Tensor:
        return self._step.write(*arguments, **named)

    def attend(self, layer: int, q: Tensor, gate: Tensor | None, out: Tensor) -> None:
        self._step.attend(layer, q, gate, out)
        event = torch.cuda.Event()
        event.record()
        self._events.append(event)
