"""Lookups, prefetches, loads and stores under way. Each is done when every rank has answered."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from inferd.engine.commands import Done, Load, Lookup, Prefetch, Store, Stored, TransferCommand


class Transfers:
    def __init__(self, send: Callable[[TransferCommand], None], ranks: int) -> None:
        self.send = send
        self.finished_step = 0
        """Copies wait for this step on each rank. No later one reads or writes what they touch."""
        self.stores_are_urgent = False
        """A store holds its pages, so one that waits for kvd's disk would hold up other requests."""
        self._ranks = ranks
        self._ids = itertools.count(1)
        self._open: dict[int, tuple[Callable[[Done], None], list[Done]]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def lookup(
        self,
        keys: list[bytes],
        held: list[list[tuple[int, int]]],
        then: Callable[[Done], None],
        counts: bool = True,
        asks_remote: bool = True,
    ) -> int:
        return self._start(Lookup(next(self._ids), b"".join(keys), held, counts, asks_remote), then)

    def prefetch(
        self, keys: list[bytes], blocks: list[list[int]], then: Callable[[Done], None], for_s: float = math.inf
    ) -> int:
        """`blocks` has a list for each group."""
        columns = [b"".join(keys[block] for block in of_group) for of_group in blocks]
        return self._start(Prefetch(next(self._ids), columns, for_s), then)

    def load(self, lookup: int, units: list[list[tuple[int, int]]], then: Callable[[Done], None]) -> int:
        return self._start(Load(next(self._ids), lookup, units, self.finished_step), then)

    def store(self, items: list[Stored], tenant: int, then: Callable[[Done], None]) -> int:
        return self._start(Store(next(self._ids), items, tenant, self.finished_step, self.stores_are_urgent), then)

    def collect(self, done: Done) -> None:
        then, answers = self._open[done.id]
        answers.append(done)
        if len(answers) == self._ranks:
            del self._open[done.id]
            then(_merge(answers))

    def _start(self, command: Lookup | Prefetch | Load | Store, then: Callable[[Done], None]) -> int:
        self._open[command.id] = then, []
        self.send(command)
        return command.id


def _merge(answers: list[Done]) -> Done:
    """A block is there only if every machine has it, and valid only if every rank's parts were."""
    answers = [answer for answer in answers if not answer.abstains]
    if len(answers) == 1:
        return answers[0]
    merged = Done(answers[0].id, failed=sorted({piece for answer in answers for piece in answer.failed}))
    if all(answer.tiers for answer in answers):
        for of_group in zip(*(answer.tiers for answer in answers), strict=True):
            tiers = np.stack([np.frombuffer(tier, np.uint8) for tier in of_group])
            merged.tiers.append((tiers.max(0) * tiers.all(0)).tobytes())
    return merged
