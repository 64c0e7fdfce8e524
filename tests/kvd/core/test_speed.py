"""The daemon's measure of a lower tier, on tiers whose rates are known."""

import itertools

import pytest

from kvd.core.requests.speed import Speedometer
from kvd.protocol import DISK

MB = 1_000_000
_tickets = itertools.count()


def burst(meter, now_s, objects, bytes_per_s, threads=1, size_bytes=4 * MB, latency_s=0):
    """The threads share the rate, so their reads end together. Returns the rate that was reported after each."""
    tickets, rates = list(itertools.islice(_tickets, objects)), []
    for ticket in tickets:
        meter.began(ticket, size_bytes, now_s)
    for index, ticket in enumerate(tickets):
        ended_s = now_s + latency_s + (index // threads + 1) * threads * size_bytes / bytes_per_s
        meter.ended(ticket, True, ended_s)
        rates.append(meter.report(ended_s).bytes_per_s)
    return rates


@pytest.mark.parametrize("threads", [1, 4, 8])
def test_overlapping_reads_give_the_whole_tiers_rate_and_never_shake_a_right_one(threads):
    meter = Speedometer(DISK)
    assert burst(meter, 0, 16, 100 * MB, threads)[-1] == pytest.approx(100 * MB)
    assert burst(meter, 9, 16, 100 * MB, threads) == pytest.approx([100 * MB] * 16)


@pytest.mark.parametrize("arrives", [True, False])
def test_a_snapshot_neither_hides_its_share_of_the_tier_nor_counts_at_once_when_it_ends(arrives):
    meter = Speedometer(DISK)
    meter.gauged(200 * MB, 0)
    meter.began(-1, 160 * MB, 0)
    for block in range(20):
        meter.began(block, 4 * MB, block / 10)
        if block < 10:
            meter.progressed(-1, 16 * MB)
        if block == 10:
            meter.ended(-1, arrives, 1)
        if block >= 10:
            burst(meter, block / 10, 4, 200 * MB)
        meter.ended(block, True, (block + 1) / 10)
        assert meter.report(2).bytes_per_s == pytest.approx(200 * MB)
    assert meter.report(2).backlog_bytes == 0


def test_a_tier_that_is_never_idle_is_still_seen_to_turn_fast():
    meter = Speedometer(DISK)
    meter.began(-1, MB, 0)
    for now_s in range(32):
        rates = burst(meter, now_s, 25 if now_s < 25 else 100, (100 if now_s < 25 else 400) * MB)
        meter.began(-2 - now_s, MB, now_s + 1)
        meter.ended(-1 - now_s, False, now_s + 1)
    assert rates[-1] == pytest.approx(400 * MB)


def test_late_news_of_a_stalled_read_is_ignored():
    meter = Speedometer(DISK)
    meter.began(-1, 160 * MB, 0)
    meter.ended(-1, False, 5)
    assert burst(meter, 100, 16, 500 * MB)[-1] == pytest.approx(500 * MB)
    meter.progressed(-1, 4 * MB)
    meter.ended(-1, True, 101)
    assert (meter.report(101).bytes_per_s, meter.report(101).backlog_bytes) == pytest.approx((500 * MB, 0))


def test_one_read_shows_that_a_tier_has_turned_slow_or_fast():
    meter = Speedometer(DISK)
    for now_s, rate in enumerate([2000 * MB, 10 * MB, 2000 * MB]):
        assert burst(meter, now_s, 1, rate) == pytest.approx([rate])


def test_a_tiers_own_estimate_counts_only_until_it_has_delivered_an_object():
    meter = Speedometer(DISK)
    meter.gauged(500 * MB, 1)
    assert (meter.report(3).bytes_per_s, meter.report(3).age_s) == (500 * MB, 2)
    assert burst(meter, 3, 1, 10 * MB) == pytest.approx([10 * MB])
    meter.gauged(500 * MB, 4)
    assert meter.report(4).bytes_per_s == pytest.approx(10 * MB)


def test_small_reads_and_misses_do_not_lower_the_rate():
    meter = Speedometer(DISK)
    meter.searched(0.05)
    burst(meter, 0, 100, 1000 * MB, latency_s=0.05)
    burst(meter, 1, 1, 1000 * MB, size_bytes=4096, latency_s=0.05)
    meter.began(-1, MB, 2)
    assert meter.report(2).backlog_bytes == MB
    meter.ended(-1, False, 5)
    speed = meter.report(5)
    assert (speed.bytes_per_s, speed.backlog_bytes, speed.age_s) == pytest.approx((1000 * MB, 0, 3.95), rel=1e-3)


def test_one_late_answer_is_soon_forgotten():
    meter = Speedometer(DISK)
    for seconds, latency_s in [(0.004, 0.004), (2.004, 0.504), (0.005, 0.005)]:
        meter.searched(seconds)
        assert meter.report(0).latency_s == pytest.approx(latency_s)
