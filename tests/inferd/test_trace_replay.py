"""`inferd bench trace`: the requests that a trace becomes, their replay, and the search for a rate."""

import asyncio
import itertools
import json
import operator
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from inferd.bench import rate_search
from inferd.bench.errors import RefusedError
from inferd.bench.replay import replay
from inferd.bench.traffic import Traffic
from inferd.cli import main
from kvd.sizing.traces import read_trace
from tests.support.serving.scripted import InProcessServer, Loop, ScriptedEngine, text_model

LINES = [(5000, 1100, 3, [0, 1, 2]), (5100, 700, 0, [0, 3]), (5200, 1600, 90, [0, 1, 4, 5]), (5300, 900, 2, [0, 6])]


def write(path, lines=LINES):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    path.write_text("".join(json.dumps(dict(zip(names, line, strict=True))) + "\n" for line in lines))
    return path


def traffic_of(tmp_path, lines=LINES, **options):
    return Traffic(read_trace(write(tmp_path / "trace", lines), timed=True), 50_000, **options)


def common(one, other):
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def shared_tokens(traffic):
    """For each prompt, its longest common prefix with an earlier one."""
    prompts = [traffic.prompt(request, b"") for request in traffic.requests]
    assert list(map(len, prompts)) == [request.prompt_tokens for request in traffic.requests]
    return [max((common(new, old) for old in prompts[:at]), default=0) for at, new in enumerate(prompts)]


def test_prompts_share_the_traces_blocks_and_a_next_turn_all_of_the_last_prompt(tmp_path):
    turns = [(5400, 1700, 1, [0, 1, 4, 7]), (5500, 2100, 1, [0, 1, 4, 8, 9]), (5600, 1536, 1, [0, 1, 10])]
    traffic = traffic_of(tmp_path, LINES + turns)
    assert shared_tokens(traffic) == [0, 512, 1100, 512, 1600, 1700, 1024]
    assert traffic.prompt(traffic.requests[0], b"a")[:9] != traffic.prompt(traffic.requests[0], b"b")[:9]


def test_a_slice_is_in_the_order_of_time_and_cut_to_the_limits(tmp_path):
    traffic = traffic_of(tmp_path, LINES[::-1], skip=1, requests=2, max_input_len=1000, max_output_len=5)
    requests = [(round(each.arrival_s, 6), each.prompt_tokens, each.reply_tokens) for each in traffic.requests]
    assert requests == [(0, 700, 1), (0.1, 1000, 5)]
    assert traffic.speed_for(20) == pytest.approx(2)


def test_a_trace_from_kvd_record_has_no_replies_and_may_lack_its_last_block(tmp_path):
    line = {"timestamp": 0.5, "input_length": 130, "hash_ids": ["a", "b"], "block_tokens": 64}
    (tmp_path / "trace").write_text(f"{json.dumps(line)}\n" * 2)
    traffic = Traffic(read_trace(tmp_path / "trace", timed=True), 50_000)
    assert shared_tokens(traffic)[1] >= 128 and traffic.requests[0].reply_tokens == 32


class StandIn:
    """An endpoint that reports the given times. None is a refusal, and infinity a reply that never comes."""

    def __init__(self, times_s):
        self._times_s = iter(times_s)

    async def complete(self, prompt, max_tokens, timing):
        if (seconds := next(self._times_s)) is None:
            raise RefusedError
        if seconds == float("inf"):
            await asyncio.Future()
        timing.arrivals_s, timing.prompt_tokens = [seconds], len(prompt)
        timing.cached_tokens, timing.cached_by_tier = 30, {"ram": 10, "disk": 20}


@pytest.mark.parametrize(
    "last_two, kept, p90_s, refused",
    [([9000, 10_000], True, 9000, 0), ([None, 9600], False, 9600, 1), ([None] * 2, False, None, 2)],
)
def test_the_limit_is_kept_if_nine_in_ten_first_tokens_are_within_it(tmp_path, last_two, kept, p90_s, refused):
    traffic = traffic_of(tmp_path, [(at, 100, 1, [at]) for at in range(10)])
    result = asyncio.run(replay(StandIn([*range(1000, 9000, 1000), *last_two]), traffic, 2, limit_s=9500))
    assert (result.kept_limit, result.refused, result.requests_per_s) == (kept, refused, pytest.approx(2000))
    assert result.first_token_p50_ms == pytest.approx(5e6, rel=0.02)
    assert result.first_token_p90_ms == (p90_s and pytest.approx(1e3 * p90_s, rel=0.02))
    assert (result.hit_share, result.hit_shares) == (0.3, {"ram": 0.1, "disk": 0.2})


def test_a_trial_ends_once_too_many_are_late_without_waiting_for_them_or_for_the_rest(tmp_path):
    traffic = traffic_of(tmp_path, [(0 if at < 2 else 10**9, 100, 1, [at]) for at in range(10)])
    result = asyncio.run(replay(StandIn([float("inf")] * 2), traffic, 1, limit_s=0.01, gives_up=True))
    assert (result.kept_limit, result.requests) == (False, 2)


@pytest.mark.parametrize("capacity", [0.7, 4.1, 5, 33, 0, 1e9])
def test_the_search_closes_in_on_a_servers_capacity(capacity):
    async def trial(rate):
        return SimpleNamespace(kept_limit=rate <= capacity)

    found = asyncio.run(rate_search.search(trial, 4, max_trials=9))
    kept, missed = found.highest_rate_kept, found.lowest_rate_missed
    assert (kept is None, missed is None) == (capacity == 0, capacity == 1e9)
    if kept and missed:
        assert kept <= capacity < missed <= 1.05 * kept and len(found.trials) <= (6 if 4 < capacity < 6 else 9)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    loop, engine = Loop(), ScriptedEngine()
    engine.script = [65] * 100
    with InProcessServer(loop, engine, text_model(tmp_path_factory.mktemp("model"), None, None)) as server:
        yield server
    loop.close()


def bench(server, *arguments):
    server.engine.requests.clear()
    return CliRunner().invoke(main, ["bench", "trace", *map(str, arguments), "--url", server.url])


def test_the_command_replays_a_trace_after_trying_its_longest_request(server, tmp_path):
    result = json.loads(bench(server, write(tmp_path / "trace"), "--rate", 100, "--limit", 600, "--json").stdout)
    sizes = [(len(request.prompt), request.max_tokens) for request in server.engine.requests]
    assert (sizes[0], sorted(sizes[1:])) == ((1600, 90), [(700, 1), (900, 2), (1100, 3), (1600, 90)])
    assert (result["requests"], result["kept_limit"], result["requests_per_s"]) == (4, True, pytest.approx(100))
    assert result["hit_shares"] == {"ram": 4 / 4300}


def test_the_command_searches_with_new_tokens_in_each_trial(server, tmp_path):
    result = bench(server, write(tmp_path / "trace"), "--speed", 10, "--find-rate", "--limit", 600, "--max-trials", 2)
    assert result.stdout.split()[-4:] == ["highest_rate_kept", "150.00", "lowest_rate_missed", "-"]
    assert len({tuple(request.prompt[:64]) for request in server.engine.requests}) == 3


@pytest.mark.parametrize(
    "text, flags, message",
    [
        ('{"input_length": 9, "hash_ids": [1]}', [], "line 1: Object missing required field `timestamp`"),
        ('{"timestamp": "12:00", "input_length": 9, "hash_ids": [1]}', [], "in milliseconds"),
        ('{"timestamp": 0, "input_length": 9, "hash_ids": [1]}', ["--find-rate"], "the same timestamp"),
        ('{"timestamp": 0, "input_length": 9, "hash_ids": [1]}', ["--skip", 1], "leaves none"),
        ('{"timestamp": 0, "input_length": 5000, "hash_ids": [1]}', ["--block-tokens", 5000], "--max-input-len"),
        ("", ["--speed", "nan"], "must be a number"),
        ("", ["--speed", 1, "--rate", 1], "keep one"),
        (None, [], "No such file"),
    ],
)
def test_bad_input_is_named(server, tmp_path, text, flags, message):
    if text is not None:
        (tmp_path / "trace").write_text(text)
    result = bench(server, tmp_path / "trace", *flags)
    assert result.exit_code and message in result.stderr, result.output


def test_a_search_that_is_out_of_time_still_brackets_the_rate_roughly():
    async def trial(rate):
        return SimpleNamespace(kept_limit=rate <= 1)

    found = asyncio.run(rate_search.search(trial, 4, 9, first_step=2, has_time_for=lambda rate: False))
    assert (len(found.trials), found.highest_rate_kept, found.lowest_rate_missed) == (6, 1, pytest.approx(2**0.25))
