"""The scheduler under random traffic, cancellations, scarce memory, late steps, failing loads and erratic tiers."""

import itertools
import os
from collections import Counter
from random import Random

import pytest

from inferd.engine.limits import Limits
from inferd.engine.messages import Request
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.pace import Work
from inferd.engine.scheduling.scheduler import Scheduler
from inferd.engine.scheduling.sequence import Phase, Sequence
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.cache_groups import BLOCK_TOKENS, AttentionGroup, StateGroup
from tests.support.engines.simulated_device import SimulatedDevice, SimulatedKvd, continuation

PAGED = AttentionGroup("attention", 1, 1, 1, 16, 1.0)
WINDOW = AttentionGroup("sliding", 1, 1, 1, 16, 1.0, window=100)
DRAFTS = AttentionGroup("mtp", 1, 1, 1, 16, 1.0, drafts=True)
STATE = StateGroup("state", 1, 1, 1, 16, 16, 4)
MODELS = {"paged": [PAGED], "hybrid": [PAGED, STATE], "drafting": [PAGED, STATE, DRAFTS], "window": [WINDOW, PAGED]}
SITUATIONS = [(phase, "with a reply") for phase in ("loading", "waiting", "prefill")]


def near_a_block_edge(random, length, most):
    """Faults gather where a block ends, so every other length is moved to within two tokens of such a place."""
    if random.random() < 0.5:
        length += -length % BLOCK_TOKENS + random.randint(-2, 2)
    return min(length, most)


def situation(seq):
    return seq.phase.name.lower(), "with a reply" if seq.generated else "without a reply"


def simulate(groups, seed, slow_tiers=False):
    random = Random(seed)
    # In a crowded run, short prompts with long replies keep preempting one another, and come back from kvd.
    crowded = seed % 3 == 0 and not slow_tiers
    max_len, seqs = (250, 3) if crowded else (700, random.randint(1, 6))
    new_tokens, reply_tokens = ([20, 60], [130, 190]) if crowded else ([0, 5, 64, 120, 300], [1, 10, 90, 150])
    limits = Limits(max_len, seqs, random.choice([24, 64, 100, 256, 2048]), 3 * (DRAFTS in groups))
    least = {"state": limits.max_seqs + 2, "window": WINDOW.window_blocks + 7}
    units = [
        least.get(group.kind, limits.max_blocks) + random.choice([0, 0, 3, 40]) * (not crowded) for group in groups
    ]
    device = SimulatedDevice(groups, random)
    kvd = SimulatedKvd(device, random, fault_rate=random.choice([0, 0.3]), slow_tiers=slow_tiers)
    transfers = Transfers(kvd.send, 1) if random.random() < 0.8 or slow_tiers else None
    scheduler = Scheduler(limits, Cache(groups, units), transfers)
    scheduler.costs.learn_prefill(Work(1024, 1024**2 / 2), 1.0)
    texts, replies, open_requests, ids = [[1]], {}, {}, itertools.count()
    if slow_tiers:  # Long prompts that come again, mostly from kvd.
        texts, new_tokens, reply_tokens = [random.choices(range(251), k=600)], [0, 5], [1, 3]
    finished_steps, unsent, stops = [], 4 if crowded else 10, Counter()
    # Some situations last for a moment only, so a crowded run stops whatever request is in one of them.
    hunted = SITUATIONS[seed // 3 % 3] if crowded else None

    def stop(seq):
        del open_requests[seq.request.id]
        stops[situation(seq)] += 1
        dropped_tokens = random.choice([0, 1, 2, 3, BLOCK_TOKENS, 2 * BLOCK_TOKENS])
        scheduler.stop(seq.request.id, max(0, len(replies[seq.request.id]) - dropped_tokens))

    for _ in range(100_000):
        for seq in [seq for seq in open_requests.values() if situation(seq) == hunted and random.random() < 0.7]:
            stop(seq)
        stops["paused"] += any(seq.phase is Phase.PAUSED for seq in open_requests.values())
        event = random.random()
        if event < 0.03 and unsent:
            unsent -= 1
            known = [1] if crowded else random.choice(texts)
            prompt = known[: random.choice([len(known), random.randint(1, len(known))])]
            length = near_a_block_edge(random, len(prompt) + random.choice(new_tokens), max_len - 1)
            prompt = (prompt + [random.randrange(251) for _ in range(length)])[:length]
            points = random.choice([None, [random.randint(0, len(prompt)) for _ in range(2)]])
            max_tokens = near_a_block_edge(random, length + random.choice(reply_tokens), max_len) - length
            request = Request(id=next(ids), prompt=prompt, max_tokens=max(1, max_tokens), resume_points=points)
            request.shared_points = random.choice([[], [random.randint(0, len(prompt))]])
            request.priority = random.choice([0, 0, -1, 1])
            open_requests[request.id], replies[request.id] = Sequence(request, bytes(16), None), []
            texts.append(prompt + continuation(prompt, max_tokens))
            scheduler.add(open_requests[request.id])
        elif 0.03 < event < 0.0315 and open_requests and not crowded:
            stop(random.choice(list(open_requests.values())))
        elif 0.04 < event < (0.09 if slow_tiers else 0.043):
            for pool in scheduler.cache.pools:
                pool.forget()
        elif slow_tiers and 0.09 < event < 0.16:
            scheduler.admission.slow_hits.observe(kvd.report())
        elif event < 0.25 and kvd.under_way:
            transfers.collect(kvd.finish_one())
            scheduler.publisher.flush()
        elif event < 0.45 and device.queue:
            finished_steps.append(device.run_one())
        elif event < 0.65 and finished_steps:
            for seq, output in scheduler.commit(finished_steps.pop(0)):
                request = seq.request
                replies[request.id] += output.tokens
                assert sum((output.cached or {}).values()) < len(request.prompt)
                if output.finish:
                    assert replies[request.id] == continuation(request.prompt, request.max_tokens)
                    del open_requests[request.id]
        elif batch := scheduler.schedule():
            device.launch(batch)
        elif scheduler.is_idle and not unsent:
            break
    stats = scheduler.stats(True)
    assert scheduler.is_idle and not open_requests, stats
    assert not any(stats.units_in_use.values()) and not kvd.matches
    events = {"preemptions": stats.preemptions, "failed_loads": stats.failed_loads, "mixed_steps": device.mixed_steps}
    events |= {"prefetched": kvd.prefetched, "cancelled": len(kvd.cancelled)}
    return Counter(stats.cached_tokens | stats.lookup_stops | events) + stops


@pytest.mark.parametrize("model", MODELS)
def test_answers_are_right_and_nothing_leaks(model):
    seen = sum(
        (simulate(MODELS[model], seed) for seed in range(int(os.environ.get("SIMULATION_SEEDS", 36)))), Counter()
    )
    assert all(seen[kind] for kind in ("gpu", "ram", "preemptions", "failed_loads", "mixed_steps", *SITUATIONS)), seen


@pytest.mark.parametrize("model", MODELS)
def test_the_same_with_slow_tiers_whose_speeds_keep_changing(model):
    seeds = range(int(os.environ.get("SIMULATION_SEEDS", 36)) // 2)
    seen = sum((simulate(MODELS[model], seed, slow_tiers=True) for seed in seeds), Counter())
    assert all(seen[kind] for kind in ("disk", "remote", "slow_tier", "prefetched", "cancelled", "paused")), seen
