"""Cold prompts arrive beside a running reply, on devices whose steps take known times."""

from random import Random

import pytest

from inferd.engine.commands import Prefill, StepResult
from inferd.engine.limits import Limits
from inferd.engine.messages import Request
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.pace import Pace, Work
from inferd.engine.scheduling.scheduler import Scheduler
from inferd.engine.scheduling.sequence import Sequence
from inferd.models.cache_groups import AttentionGroup

# Seconds for reading the weights, for a token's matmuls, and for a token's attention to one key.
DEVICES = {"dense": (0.018, 72e-6, 7e-10), "experts": (0.005, 13e-6, 2.4e-10), "slow": (0.05, 600e-6, 5e-9)}


def new_scheduler():
    return Scheduler(Limits(40_000, 4, 8704, 0), Cache([AttentionGroup("a", 1, 1, 1, 16, 1.0)], [3000]), None)


def result_of(batch, seconds):
    tokens = [[1] * entry.samples for entry in batch.entries]
    return StepResult(tokens, [True] * len(tokens), [[] for _ in tokens], seconds=seconds)


def run(device, with_reply, long_steps_take=1.0):
    """The seconds of each step while three prompts of 32,000 tokens are computed."""
    weights_s, token_s, pair_s = DEVICES[device]
    random = Random(0)
    scheduler = new_scheduler()

    def add(id, tokens, max_tokens):
        request = Request(id=id, prompt=random.choices(range(100), k=tokens), max_tokens=max_tokens)
        scheduler.add(Sequence(request, bytes(16), None))

    def step():
        batch = scheduler.schedule()
        chunks = batch.step.chunks if isinstance(batch.step, Prefill) else []
        compute_s = sum(len(c.tokens) * (token_s + pair_s * (c.start + len(c.tokens) / 2)) for c in chunks)
        seconds = max(weights_s, compute_s + 0.002) * random.uniform(0.98, 1.02)
        seconds *= long_steps_take if sum(len(c.tokens) for c in chunks) >= 4096 else 1
        scheduler.commit(result_of(batch, seconds))
        assert not replying or any(entry.seq.request.id == 0 for entry in batch.entries)
        return seconds

    replying = False
    if long_steps_take != 1:
        add(4, 32_000, 1)
        while not scheduler.is_idle:
            step()
    if replying := with_reply:
        add(0, 40, 30_000)
        step(), step()
    for id in (1, 2, 3):
        add(id, 32_000, 1)
    times = [step()]
    while len(scheduler.admission.running) > with_reply:
        times.append(step())
    return times


@pytest.mark.parametrize("device", DEVICES)
def test_a_reply_waits_no_longer_than_its_gap_and_prompts_use_most_of_it(device):
    gap_s = max(0.15, 8 * DEVICES[device][0])
    times, alone = run(device, True), run(device, False)
    assert max(times) <= gap_s
    assert sorted(times)[len(times) // 2] >= 0.6 * gap_s
    assert sum(times) <= 1.05 * sum(alone)


def test_earlier_long_steps_with_faster_kernels_do_not_lengthen_the_gap():
    assert max(run("dense", True, long_steps_take=0.8)) <= 0.15


def test_prompts_alone_take_whole_steps():
    assert len(run("dense", False)) <= 3 * 5


def test_only_a_new_size_that_could_overrun_the_gap_waits_for_the_step_before():
    pace = Pace()
    for tokens in (500, 1000, 1500):
        pace.learn(Work(tokens), tokens * 1e-4)
    long, short = Work(1279, rider_tokens=1), Work(200, rider_tokens=1)
    assert pace.note_launch(long, long)
    assert not pace.note_launch(long, long)
    assert pace.note_launch(Work(1264, rider_tokens=16), long)
    assert not pace.note_launch(short, short)
    assert pace.note_launch(Work(300, rider_tokens=1), long)


@pytest.mark.parametrize(("launch_s", "decodes"), [(0.05, []), (0.077, [1])])
def test_a_slow_host_launches_one_decode_behind_its_first_step_and_then_keeps_ahead(launch_s, decodes):
    scheduler, steps = new_scheduler(), []
    scheduler.add(Sequence(Request(id=0, prompt=[0] * 60, max_tokens=100), bytes(16), None))
    for _ in range(2):
        scheduler.commit(result_of(scheduler.schedule(), 0.015))
    scheduler.add(Sequence(Request(id=1, prompt=[1] * 32_000, max_tokens=1), bytes(16), None))
    for _ in range(6):
        steps.append(scheduler.schedule().step)
        scheduler.learn_launch(launch_s)
        if len(scheduler.in_flight) == 2:
            scheduler.commit(result_of(scheduler.in_flight[0], 0))
    assert [index for index, step in enumerate(steps) if not isinstance(step, Prefill)] == decodes
