"""Hits in a disk or remote tier are loaded only as far as that pays. All times are simulated."""

import dataclasses
import functools

import pytest

from kvd.protocol import DISK, RAM, REMOTE
from tests.support.engines.timed_engine import DRAFTS, OBJECT_BYTES, PAGED, STATE, TimedEngine

MODELS = {"paged": [PAGED], "hybrid": [PAGED, STATE]}
GB = 1e9
LONG = 32_768


@functools.cache
def recomputed_s(model, tokens):
    return TimedEngine(MODELS[model], GB).ask([0] * tokens).first_token_s


def loaded_s(model, tokens, bytes_per_s):
    """With the tier busy from the first moment, and then the last block's step."""
    size_bytes = (tokens - 1) // 64 * OBJECT_BYTES[PAGED] + OBJECT_BYTES[STATE] * (model == "hybrid")
    return size_bytes / bytes_per_s + 0.028


def better_s(model, tokens, bytes_per_s):
    return min(recomputed_s(model, tokens), loaded_s(model, tokens, bytes_per_s))


def acquainted(model, bytes_per_s, tier=DISK, **settings):
    engine = TimedEngine(MODELS[model], bytes_per_s, tier, **settings)
    engine.ask(engine.stored(4096))
    engine.wait(0.3)
    return engine


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "tier, bytes_per_s", [(REMOTE, 0.1 * GB), (REMOTE, 0.9 * GB), (DISK, 1.3 * GB), (DISK, 7 * GB)]
)
def test_the_first_token_is_as_early_as_with_the_better_way(model, tier, bytes_per_s):
    engine = acquainted(model, bytes_per_s, tier)
    for tokens in (300, 1024, 4096, LONG):
        reply = engine.ask(engine.stored(tokens))
        assert reply.first_token_s <= 1.05 * better_s(model, tokens, bytes_per_s), tokens
        assert reply.reason == ("complete" if sum(reply.cached.values()) == (tokens - 1) // 64 * 64 else "slow_tier")
        engine.wait(0.3)


@pytest.mark.parametrize("tokens", [2048, 4096, 8192])
@pytest.mark.parametrize("gain", [0.7, 0.9, 1.1, 1.3, 2])
def test_a_snapshot_among_the_blocks_does_not_mislead_where_the_two_ways_are_close(tokens, gain):
    bytes_per_s = GB * (loaded_s("hybrid", tokens, GB) - 0.028) / (recomputed_s("hybrid", tokens) / gain - 0.028)
    engine = acquainted("hybrid", bytes_per_s)
    for _ in range(3):
        assert engine.ask(engine.stored(tokens)).first_token_s <= 1.05 * better_s("hybrid", tokens, bytes_per_s)
        engine.wait(0.6)


@pytest.mark.parametrize("bytes_per_s", [0, 0.01 * GB, 3 * GB])
def test_a_tier_that_was_never_read_costs_the_first_request_no_more(bytes_per_s):
    engine = TimedEngine(MODELS["hybrid"], bytes_per_s)
    assert engine.ask(engine.stored(LONG)).first_token_s <= 1.05 * better_s("hybrid", LONG, bytes_per_s or 1)


def test_always_loading_waits_for_any_tier():
    engine = TimedEngine(MODELS["hybrid"], 0.1 * GB, always_loads=True)
    reply = engine.ask(engine.stored(1024))
    assert (reply.cached, reply.reason) == ({"disk": 960}, "complete")
    assert reply.first_token_s > 10 * recomputed_s("hybrid", 1024)


@pytest.mark.parametrize("model", MODELS)
def test_the_part_in_ram_is_loaded_when_the_rest_does_not_pay(model):
    engine = acquainted(model, 0.1 * GB)
    reply = engine.ask(engine.stored(4000, in_ram=3072))
    assert (reply.cached, reply.reason) == ({"ram": 3072}, "slow_tier")


def test_a_snapshot_on_disk_is_read_for_the_sake_of_the_blocks_in_ram():
    engine = acquainted("hybrid", 0.4 * GB)
    prompt = engine.stored(20_000, in_ram=16_384)
    engine.kvd.objects |= {name: DISK for name in engine.kvd.objects if name[0] == 1}
    assert engine.ask(prompt).cached == {"ram": 16_320, "disk": 64}


def test_a_hit_in_ram_does_not_wait_for_its_draft_blocks():
    engine = TimedEngine([PAGED, DRAFTS], 0.01 * GB)
    prompt = engine.stored(4096, in_ram=4096)
    engine.kvd.objects |= {name: DISK for name in engine.kvd.objects if name[0] == 1}
    reply = engine.ask(prompt)
    assert (reply.cached, reply.reason) == ({"ram": 4032}, "complete") and reply.first_token_s < 0.03


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("bytes_per_s", [0, 0.05 * GB])
def test_a_load_is_given_up_when_its_tier_stalls_or_turns_slow(model, bytes_per_s):
    engine = acquainted(model, 2 * GB)
    reply = engine.send(engine.stored(LONG))
    engine.wait(0.5)
    engine.kvd.bytes_per_s = bytes_per_s
    assert engine.finish(reply).first_token_s < 0.5 + 1.35 * recomputed_s(model, LONG)
    assert reply.reason == "slow_tier" and not engine.scheduler.admission.failed_loads
    assert model == "hybrid" or reply.cached["disk"] > 0.4 * LONG
    assert engine.ask(engine.stored(4096)).first_token_s <= 1.05 * recomputed_s(model, 4096)


def test_a_load_goes_on_when_its_tier_slows_down_and_still_pays():
    engine = acquainted("hybrid", 4 * GB)
    reply = engine.send(engine.stored(LONG))
    engine.wait(0.2)
    engine.kvd.bytes_per_s = 2 * GB
    assert engine.finish(reply).cached == {"disk": LONG - 64} and reply.first_token_s < 1


def test_a_tier_that_is_fast_again_is_noticed_by_the_next_request():
    engine = acquainted("hybrid", 0.05 * GB)
    engine.kvd.bytes_per_s = 3 * GB
    engine.wait(1.1)
    assert engine.ask(engine.stored(LONG)).first_token_s <= 1.05 * loaded_s("hybrid", LONG, 3 * GB)


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_that_is_being_computed_turns_to_a_tier_that_has_come_back(model):
    engine = TimedEngine(MODELS[model], 0)
    reply = engine.send(engine.stored(LONG))
    engine.wait(0.1)
    engine.kvd.bytes_per_s = 7 * GB
    assert engine.finish(reply).first_token_s < 0.65 * recomputed_s(model, LONG)
    assert (reply.cached, reply.reason) == ({"disk": LONG - 64 - 2 * 8192}, "complete")
    assert engine.scheduler.admission.lookup_stops == {"complete": 1}


@pytest.mark.parametrize("in_ram, latency_s", [(0, 2), (LONG - 1024, 2), (LONG - 1024, 0.2)])
def test_no_request_waits_for_a_remote_tier_that_is_slow_to_answer(in_ram, latency_s):
    times_s = []
    for tier in (DISK, REMOTE):
        engine = acquainted("hybrid", 0.1 * GB, tier)
        engine.kvd.latency_s = latency_s
        reply = engine.ask(engine.stored(LONG, in_ram))
        times_s.append(reply.first_token_s)
    assert reply.reason == "slow_tier" and times_s[1] <= 1.05 * times_s[0]


def test_a_load_that_is_a_little_slower_is_taken_to_leave_the_device_to_others():
    for others, cached in [(0, {}), (4, {"disk": 8128})]:
        engine = acquainted("paged", 0.6 * GB)
        for _ in range(others):
            engine.finish(engine.send([others], max_tokens=1000))
        assert engine.ask(engine.stored(8192)).cached == cached


def test_a_burst_of_hits_is_shared_between_the_tier_and_the_device():
    def last_s(always_loads):
        engine = acquainted("paged", 1 * GB, always_loads=always_loads)
        replies = [engine.send(engine.stored(4096)) for _ in range(8)]
        return max(engine.finish(reply).first_token_s for reply in replies)

    assert last_s(False) < 0.85 * last_s(True)


@pytest.mark.parametrize("ram_hits, read_hits", [(100, 5), (10, 2), (1, 1)])
def test_the_hits_of_waiting_requests_are_read_into_a_share_of_ram_in_the_queues_order(ram_hits, read_hits):
    hit_bytes = 63 * OBJECT_BYTES[PAGED] + OBJECT_BYTES[STATE]
    engine = TimedEngine(MODELS["hybrid"], 2 * GB, max_seqs=1, ram_bytes=ram_hits * hit_bytes)
    engine.send([0], max_tokens=50)
    replies = [engine.send(engine.stored(4096)) for _ in range(5)]
    engine.wait(1.2)
    assert engine.kvd.read_bytes == read_hits * hit_bytes
    assert sum(tier == RAM for tier in engine.kvd.objects.values()) == 64 * read_hits
    times_s = [engine.finish(reply).first_token_s for reply in replies]
    assert all(reply.cached == {"disk": 4032} for reply in replies)
    assert times_s[read_hits - 1] < 50 * 0.026 + read_hits * 0.03


def test_stores_wait_for_a_disk_only_while_no_other_request_could_be_held_up():
    engine = TimedEngine(MODELS["hybrid"], GB)
    engine.ask([0] * 1000)
    assert not engine.kvd.urgent_stores
    engine.send([1], max_tokens=50)
    engine.ask([2] * 1000)
    assert engine.kvd.urgent_stores


@pytest.mark.parametrize("bytes_per_s", [2 * GB, 0.05 * GB])
def test_a_daemon_that_dies_while_the_report_is_made_counts_as_gone(bytes_per_s):
    """The report is read field by field, so it may have the daemon's speeds and lack the rest."""
    engine = acquainted("hybrid", bytes_per_s)
    reply = engine.send(engine.stored(LONG))
    engine.wait(0.5)
    whole = engine.kvd.report
    engine.kvd.report = lambda: dataclasses.replace(whole(), ram_bytes=0, object_bytes=())
    engine.kvd.bytes_per_s = 0.1 * GB
    engine.wait(1.5)
    assert not engine.scheduler.costs.speeds
    engine.finish(reply)
    assert not engine.scheduler.admission.failed_loads
