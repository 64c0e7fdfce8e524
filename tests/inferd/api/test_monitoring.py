"""What routers, dashboards and operators are told."""

import hashlib
import json
import logging
import os
import signal
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from inferd.config import EngineConfig
from inferd.engine.client import EngineClient
from tests.support.serving.scripted import InProcessServer, text_model
from tests.support.serving.server import wait_for
from tests.support.serving.vocabularies import write_hybrid_model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# What llm-d's router, production-stack's router and the Grafana dashboards of production-stack and vLLM 0.36 read.
READ = """cache_config_info e2e_request_latency_seconds_bucket generation_tokens_total gpu_cache_usage_perc
gpu_prefix_cache_hit_rate gpu_prefix_cache_hits_total gpu_prefix_cache_queries_total inter_token_latency_seconds_bucket
iteration_tokens_total_count kv_cache_usage_perc num_requests_running num_requests_waiting prompt_tokens_total
request_decode_time_seconds_sum request_generation_tokens_bucket request_max_num_generation_tokens_sum
request_prefill_time_seconds_sum request_prompt_tokens_bucket request_queue_time_seconds_sum request_success_total
request_time_per_output_token_seconds_bucket time_to_first_token_seconds_bucket"""


def test_vllms_series_are_served_with_the_models_name(scripted):
    server = scripted()
    server.say("XYZ", run_tokens=2)
    server.post(COMPLETIONS, {"prompt": [1, 2, 3], "n": 2})
    families = text_string_to_metric_families(server.request("/metrics")[1].decode())
    samples = [sample for family in families for sample in family.samples if sample.name.startswith("vllm:")]
    assert {f"vllm:{name}" for name in READ.split()} <= {sample.name for sample in samples}
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in samples} == {("tiny", "0")}
    expected = {
        "prompt_tokens_total": 6,
        "generation_tokens_total": 8,
        "prefix_cache_hits_total": 0,
        "external_prefix_cache_hits_total": 2,
        "inter_token_latency_seconds_count": 2,
        "request_generation_tokens_sum": 8,
        "request_max_num_generation_tokens_sum": 4,
    }
    assert {name: server.metric(f"vllm:{name}") for name in expected} == expected
    assert server.metric("vllm:request_success_total", finished_reason="stop") == 2
    assert server.metric("vllm:prompt_tokens_cached_by_source_total", source="host") == 2
    assert server.metric("vllm:cache_config_info", block_size="64", num_gpu_blocks="9") == 1
    assert server.request("/ping", b"")[0] == 200 and json.loads(server.request("/version")[1])["version"]


def test_the_render_routes_give_the_tokens_that_the_engine_would_get(scripted):
    server = scripted()
    server.say("X")
    chat, texts = {"messages": [{"role": "user", "content": "the city"}]}, {"prompt": ["the user", "asks"]}
    rendered = [server.post(f"{CHAT}/render", chat), *server.post(f"{COMPLETIONS}/render", texts)]
    assert not server.engine.requests
    server.post(CHAT, chat)
    server.post(COMPLETIONS, texts)
    assert rendered == [{"token_ids": request.prompt.tolist()} for request in server.engine.requests]


def lines(caplog):
    words = [record.getMessage().split() for record in caplog.records if record.name.endswith("request_log")]
    return [dict(word.split("=", 1) for word in line[1:]) for line in words]


def test_each_request_is_one_line_without_the_clients_text(scripted, caplog):
    caplog.set_level(logging.INFO, "inferd")
    server, key = scripted(api_keys=["one", "two"], settings={"unlogged_paths": ("/tokenize",)}), {"x-api-key": "one"}
    server.say("SECRET")
    body = {"prompt": "SECRET", "cache_salt": "SECRET", "stream": True}
    with server.open(COMPLETIONS, body, key | {"X-Request-Id": "trace-1"}) as response:
        assert response.headers["X-Request-Id"] == "trace-1" and response.read()
    wait_for(lambda: lines(caplog))
    with server.open("/v1/models", None, key | {"X-Request-Id": "SECRET status=500"}) as response:
        made_up = response.headers["X-Request-Id"]
    for path, fields in [("/v1/models/SECRET", None), ("/SECRET", None), (COMPLETIONS, body | {"model": "SECRET"})]:
        assert server.request(path, fields, key)[0] == 404
    for path, fields in [("/health", None), ("/metrics", None), ("/tokenize", body)]:
        assert server.request(path, fields, key)[0] == 200
    server.engine.script = [5, None]
    server.open(COMPLETIONS, body, key).close()
    wait_for(lambda: len(lines(caplog)) == 6)
    served, listed, *refused, left = lines(caplog)
    tenant = "key-" + hashlib.sha256(b"one").hexdigest()[:16]
    assert served.items() >= {"id": "trace-1", "route": COMPLETIONS, "status": "200", "tenant": tenant}.items()
    assert served.items() >= {"prompt_tokens": "6", "cached_ram": "1", "output_tokens": "7", "finish": "stop"}.items()
    assert 0 < float(served["prepare_ms"]) <= float(served["total_ms"])
    assert (listed["id"], left["finish"]) == (made_up, "abort") and {line["status"] for line in refused} == {"404"}
    assert "SECRET" not in caplog.text


def children(pid):
    return [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]


@pytest.fixture
def two_ranks(loop, tmp_path, monkeypatch):
    """A server on a real engine, started under a TMPDIR that no socket's path could hold, and the ranks' pids."""
    (long := tmp_path / ("long" * 40)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setattr("tempfile.tempdir", None)
    folder = str(write_hybrid_model(tmp_path, "qwen"))
    sizes = {"max_num_seqs": 4, "kv_cache_memory_bytes": 32 << 20, "kv_offloading_bytes": 0}
    config = EngineConfig(model=folder, device="cpu", load_format="dummy", tensor_parallel_size=2, **sizes)
    engine = loop.run(EngineClient.start(config))
    ranks = [engine._process.pid, *children(engine._process.pid)]
    try:
        with InProcessServer(loop, engine, text_model(long, None, None)) as server:
            yield server, ranks
    finally:
        for rank in ranks:
            os.kill(rank, signal.SIGCONT)
        loop.run(engine.close())


def test_health_fails_while_the_engine_or_a_collective_hangs(two_ranks, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "inferd")
    server, ranks = two_ranks
    assert len(ranks) == 2
    server.complete([1] * 70, 2)
    (line,) = lines(caplog)
    assert line["hit_end"] == "new_text" and float(line["prefill_ms"]) > 0
    assert server.metric("vllm:iteration_tokens_total_sum") >= 71
    for rank in ranks:
        monkeypatch.setattr("inferd.engine.client.STALL_S", 60)
        stream = server.stream(COMPLETIONS, {"prompt": [1], "max_tokens": 10_000, "ignore_eos": True})
        next(stream)
        os.kill(rank, signal.SIGSTOP)
        monkeypatch.setattr("inferd.engine.client.STALL_S", 3)
        wait_for(lambda: server.request("/health")[0] == 503)
        assert server.metric("inferd_engine_silent_seconds") > 3
        assert b"engine_stalled" in server.request(COMPLETIONS, {"prompt": [1]})[1]
        os.kill(rank, signal.SIGCONT)
        wait_for(lambda: server.request("/health")[0] == 200)
        stream.close()
