"""What preparing one request may cost. Slow loops ask here, so that no work is done for a client that has left."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

TRIALS_CPU_S = 2.0


class Abandoned(Exception):
    """Nobody waits for the result any more."""


@dataclass
class Effort:
    abandoned: threading.Event = field(default_factory=threading.Event)
    trials_cpu_s: float = TRIALS_CPU_S
    """What is left for trying out all of the request's schemas."""

    def check(self) -> None:
        if self.abandoned.is_set():
            raise Abandoned


_current: ContextVar[Effort] = ContextVar("effort")


@contextmanager
def effort(abandoned: threading.Event) -> Iterator[None]:
    """Surrounds the preparation of one request, which raises `Abandoned` soon after the event is set."""
    token = _current.set(Effort(abandoned))
    try:
        yield
    finally:
        _current.reset(token)


def current_effort() -> Effort:
    """Outside a request, each piece of work has limits of its own."""
    return _current.get(None) or Effort()
