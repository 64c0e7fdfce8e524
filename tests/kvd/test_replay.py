import json
import random

import pytest
from click.testing import CliRunner

from kvd.cli import main
from kvd.sizing.replay import replay
from kvd.sizing.traces import Shape, read_trace
from tests.support.shared import shared_file

TOKEN_BYTES = 64 << 10


def write_trace(path, prompts):
    path.write_text("".join(json.dumps({"input_length": 512 * len(ids), "hash_ids": ids}) + "\n" for ids in prompts))
    return path


def test_a_real_trace_hits_far_more_than_under_lru():
    prompts = read_trace(shared_file("traces/conversation_trace.jsonl"), 512).prompts
    outcome = replay(prompts, 512, Shape(TOKEN_BYTES), 10**6 * TOKEN_BYTES)
    assert outcome.hit_rate >= 0.10 and round(outcome.lru_hit_rate, 3) == 0.054


def test_a_hybrid_shape_beats_lru_on_a_real_trace():
    prompts = read_trace(shared_file("traces/conversation_trace.jsonl"), 512).prompts[:3000]
    outcome = replay(prompts, 512, Shape(TOKEN_BYTES, 147 << 20), 10**6 * TOKEN_BYTES)
    assert outcome.hit_rate > 1.1 * outcome.lru_hit_rate


def asked_twice(rng):
    """Whatever has been used again is never used after that, so extra life for it is the wrong guess."""
    times = [(name + delay, name) for name in range(600) for delay in (0, rng.uniform(1, 60))]
    return [name for _, name in sorted(times)]


def popular(rng):
    return [int(rng.paretovariate(0.3)) for _ in range(1200)]


@pytest.mark.parametrize("traffic", [asked_twice, popular])
def test_the_policy_learns_other_traffic_too(tmp_path, traffic):
    documents = [[f"{name}/{block}" for block in range(10)] for name in traffic(random.Random(0))]
    prompts = read_trace(write_trace(tmp_path / "trace", documents), 512).prompts
    outcome = replay(prompts, 512, Shape(TOKEN_BYTES), 400 * 512 * TOKEN_BYTES)
    assert outcome.hit_rate > outcome.lru_hit_rate > 0.1


def test_the_command_takes_tokens_or_sizes_and_a_shape(tmp_path):
    trace = write_trace(tmp_path / "trace", [[1, 2], [1, 2, 3, 4], [1, 5]])
    arguments = ["replay", str(trace), "--capacity", "0,512", "--capacity", "1G", "--json"]
    results = json.loads(CliRunner().invoke(main, arguments).stdout)["results"]
    assert [(row["capacity_tokens"], row["hit_rate"]) for row in results] == [(0, 0), (512, 2 / 8), (16384, 3 / 8)]
    results = json.loads(CliRunner().invoke(main, [*arguments, "--snapshot-size", "1M"]).stdout)["results"]
    assert results[-1]["hit_rate"] == 2 / 8  # the fork after block 1 had no snapshot yet


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "no prompts"),
        (b'{"input_length": 512, "hash_ids": [1]}\n\n{"input_length": 5', "line 3"),
        (b'{"input_length": 512}', "hash_ids"),
        (b'{"input_length": 64, "hash_ids": [1, 2, 3, 4]}', "--block-tokens"),
        ('{"input_length": 512, "hash_ids": [1]}'.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "trace").write_bytes(text)
    result = CliRunner().invoke(main, ["replay", str(tmp_path / "trace")])
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.parametrize("newline", ["\r\n", "\r", " \n\n"])
def test_a_trace_saved_by_any_editor_reads_the_same(tmp_path, newline):
    clean = write_trace(tmp_path / "clean", [[1, 2], [1, 3]])
    (tmp_path / "saved").write_bytes(clean.read_text().replace("\n", newline).encode("utf-8-sig"))
    assert read_trace(tmp_path / "saved", 512) == read_trace(clean, 512)


def test_whole_numbers_may_have_a_point_or_quotes(tmp_path):
    (tmp_path / "saved").write_text('{"input_length": "1024", "hash_ids": [1.0, "2"]}')
    assert read_trace(tmp_path / "saved", 512) == read_trace(write_trace(tmp_path / "clean", [[1, 2]]), 512)
