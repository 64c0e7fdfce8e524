"""Finds the highest request rate at which a server keeps a limit, in few replays."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from inferd.bench.replay import Replay

PRECISION = 1.05
_ROUGH_PRECISION = 1.25
_LARGEST_STEP = 4.0


@dataclass(frozen=True)
class RateSearch:
    trials: list[Replay]
    highest_rate_kept: float | None
    """In requests a second. None if no trial kept the limit."""
    lowest_rate_missed: float | None
    """None if all did."""


async def search(
    trial: Callable[[float], Awaitable[Replay]],
    first_rate: float,
    max_trials: int,
    first_step: float = 1.5,
    has_time_for: Callable[[float], bool] = lambda rate: True,
) -> RateSearch:
    """Steps away from `first_rate`, by a factor that is squared each time, until the outcome changes. Then bisects.

    Once the answer is known roughly, it tries only the rates that it `has_time_for`.
    """
    trials: list[Replay] = []
    kept = missed = None
    rate, step = first_rate, first_step
    while len(trials) < max_trials:
        trials.append(await trial(rate))
        kept, missed = (rate, missed) if trials[-1].kept_limit else (kept, rate)
        if kept is None or missed is None:
            rate = rate * step if missed is None else rate / step
            step = min(step**2, _LARGEST_STEP)
            continue
        rate = math.sqrt(kept * missed)
        if missed / kept <= (PRECISION if has_time_for(rate) else _ROUGH_PRECISION):
            break
    return RateSearch(trials, kept, missed)
