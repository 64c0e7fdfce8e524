"""Tells the server each second that the engine makes progress, for as long as it does."""

import contextlib
import os
import threading
import time

from inferd.engine.engine import Engine
from inferd.engine.lifeline import BEAT

BEAT_S = 1.0
_COMPUTING_CPU_S = 0.01


class Pulse:
    """A loop that goes round is no proof of progress, since it also does while the GPU or another rank hangs.

    Nor is a loop that stands still proof of a hang: on a CPU, one round computes a whole step.
    """

    def __init__(self, engine: Engine) -> None:
        """Must be made in the thread that runs the engine."""
        self._engine = engine
        self._rounds = self._good_rounds = 0
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._last_seen = 0, 0, 0.0

    def start(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()

    def note_round(self, moved: bool) -> None:
        self._rounds += 1
        self._good_rounds += moved or self._waits_with_reason()

    def _waits_with_reason(self) -> bool:
        """For requests, a grammar, images or this rank's own transfers, which kvd's client ends in bounded time."""
        scheduler, worker = self._engine.scheduler, self._engine.worker
        if scheduler.is_idle or scheduler.in_flight:
            return scheduler.is_idle
        return bool((worker.offload and worker.offload.under_way) or (worker.gallery and worker.gallery.is_waiting))

    def has_moved(self) -> bool:
        """Since the last call."""
        rounds, good_rounds, cpu_s = self._last_seen
        self._last_seen = self._rounds, self._good_rounds, time.clock_gettime(self._cpu_clock)
        # With a GPU, the thread also uses its core while it only waits.
        computes = self._engine.info.device == "cpu" and self._last_seen[2] > cpu_s + _COMPUTING_CPU_S
        passed_a_layer = self._engine.worker.space.milestones.any_passed()
        return self._last_seen[1] > good_rounds or passed_a_layer or (computes and self._last_seen[0] == rounds)

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_S)
            if self.has_moved():
                with contextlib.suppress(OSError):
                    os.write(0, BEAT)
