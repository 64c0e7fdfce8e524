"""The estimate at other sizes, from the traffic of the daemon's core."""

import random

import pytest

from kvd import protocol
from kvd.core import traffic
from kvd.protocol import GroupSpec
from kvd.sizing import replay, shadow, traces
from kvd.sizing.estimator import Estimator
from kvd.sizing.events import Reader
from tests.support.daemon import trace_player
from tests.support.daemon.core_rig import Rig
from tests.support.daemon.trace_player import TOKEN_BYTES, TRACE_BLOCK_TOKENS
from tests.support.daemon.wire import KV, STATE, chain
from tests.support.shared import shared_file

WINDOW = GroupSpec("window", "window", 16384, window_blocks=2)


class Watched(Rig):
    """A core with an estimator, which catches up when it is asked."""

    def __init__(self, pages, **options):
        super().__init__(pages, **options)
        self.estimator, self.reader = Estimator({"ram": pages * 4096}), Reader(0)

    def ask(self, request, _expected):
        return self.machine.traffic.read(request.cursor)

    def estimate(self):
        while events := self.reader.read(self):
            for event in events:
                self.estimator.take(event)
        return self.estimator.estimate

    def hit_blocks(self):
        return [what_if.hit_tokens // 64 for what_if in self.estimate().what_ifs]


def test_it_lies_within_three_points_of_a_replay_of_a_real_trace(monkeypatch):
    """benchmarks/sizing_estimate.py does this with the whole trace, a real daemon, every scale and both shapes."""
    monkeypatch.setattr("kvd.sizing.estimator.SCALES", (0.5, 4.0))
    monkeypatch.setattr(shadow, "_UNITS", 1 << 15)  # so that spans have several blocks, as beside a large tier
    prompts = traces.read_trace(shared_file("traces/conversation_trace.jsonl")).prompts[:700]
    rig, snapshot_pages = Watched(16384, payload=False), 37
    engine = rig.client(trace_player.groups(snapshot_pages))
    for prompt in prompts:
        trace_player.play(engine, prompt)
        estimate = rig.estimate()
    shape, rates = traces.Shape(TOKEN_BYTES, snapshot_pages * 4096), []
    for what_if in estimate.what_ifs:
        rates.append(replay.replay(prompts, TRACE_BLOCK_TOKENS, shape, what_if.capacity_bytes).hit_rate)
        assert what_if.hit_tokens / estimate.lookup_tokens == pytest.approx(rates[-1], abs=0.03)
    assert rates[1] - rates[0] > 0.06, "or one answer for all sizes would pass"


def test_documents_that_only_a_larger_cache_holds_are_hits_only_there():
    rig = Watched(64 * KV.object_bytes // 4096)
    engine, documents = rig.client(), [chain(name, 10) for name in range(20)]
    for keys in documents + random.Random(0).sample(documents, 20):
        engine.lookup(keys)
        engine.put(keys)
    half, same, twice, four_times = rig.hit_blocks()
    assert half <= 32 and half <= same <= 64 and same < twice <= 128 and four_times == 200
    assert rig.estimate().lookup_tokens == rig.machine.traffic.counters["lookup_tokens"] == 400 * 64


@pytest.mark.parametrize("groups", [[KV], [KV, STATE], [KV, WINDOW]], ids=lambda groups: groups[-1].kind)
def test_a_reply_that_was_stored_block_by_block_is_a_hit_for_the_next_turn(groups):
    rig, keys = Watched(1024), chain("chat", 9)
    engine = rig.client(groups)
    engine.lookup(keys[:3])
    for block in range(7):
        engine.put(keys, [block])
    if len(groups) > 1:
        engine.put(keys, [4, 5] if groups[1] is WINDOW else [5], group=1)
    hit = engine.positions(keys)[-1]
    assert rig.hit_blocks() == [hit] * 4 and hit == (7 if len(groups) == 1 else 6)


def test_what_the_engine_had_itself_is_a_hit_at_any_size_but_no_saving():
    rig, keys = Watched(1024), chain("chat", 8)
    engine = rig.client()
    engine.lookup(keys[:5], held=[[(0, 2)]])
    engine.put(keys[:5])
    engine.lookup(keys, held=[[(0, 2)]])
    assert rig.hit_blocks() == [2 + 5] * 4
    assert rig.machine.traffic.counters == {"lookup_tokens": 13 * 64, "hit_tokens": 7 * 64, "saved_tokens": 3 * 64}


def test_saved_time_follows_the_engines_own_speed_and_not_its_queue():
    rig = Watched(1024)
    engine = rig.client()
    for name, took_s in enumerate([2, 30, 2, 2]):
        engine.lookup(chain(name, 8))
        rig.advance(took_s)
        engine.put(chain(name, 8))
    engine.lookup(chain(1, 4))
    assert rig.estimate().saved_prefill_s == pytest.approx(1)


def test_the_log_is_bounded_and_says_what_it_dropped(monkeypatch):
    monkeypatch.setattr(traffic, "MAX_BYTES", 4096)
    rig = Watched(64)
    engine = rig.client()
    for name in range(100):
        engine.lookup(chain(name, 4))
    assert 0 < rig.estimate().lookup_tokens // 256 == 100 - rig.reader.lost < 20


def test_no_order_of_requests_upsets_the_estimator():
    rng, rig = random.Random(0), Watched(64)
    huge = GroupSpec("huge", "state", 1 << 30)
    engines = [rig.client(groups, f"{len(groups)}") for groups in ([STATE], [KV, WINDOW], [KV, WINDOW, huge])]
    pool = [*chain("keys", 6), bytes(16)]
    for _ in range(400):
        engine, keys = rng.choice(engines), rng.choices(pool, k=rng.randrange(8))
        group = rng.randrange(min(len(engine.groups), 2))
        if (action := rng.randrange(4)) == 0:
            engine.lookup(keys, held=[[(0, rng.randrange(4))]] * len(engine.groups))
        elif action == 1 and keys:
            engine.put(keys, group=group)
        else:
            engine.ask(rng.choice([protocol.Touch, protocol.Supersede])(group, b"".join(keys)))
    assert all(0 < blocks <= rig.estimate().lookup_tokens // 64 for blocks in rig.hit_blocks())
