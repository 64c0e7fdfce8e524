"""What a request does not have to compute again."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from inferd.engine.scheduling.caching import snapshots
from tests.support import tiny
from tests.support.engines.engine import running

SNAPSHOTTING = ["qwen3_5", "gemma4"]


@pytest.fixture(scope="module", params=SNAPSHOTTING)
def model(request, kvd):
    with running(request.param, kvd) as driver:
        yield request.param, driver


def restored(driver, prompt, count=4, **settings):
    driver.poison()
    return driver.generate(prompt, count, **settings)


@pytest.mark.parametrize("length", [65, 100, 128, 129])
def test_a_repeated_prompt_recomputes_at_most_a_block(model, length):
    _, driver = model
    prompt = tiny.prompt(length, length)
    first = driver.generate(prompt)
    again = restored(driver, prompt, 8)
    assert again.tokens == first.tokens
    assert 0 < length - again.cached["ram"] <= 64


def test_a_step_s_tokens_come_before_its_stores_which_a_reset_still_awaits(model):
    _, driver = model
    engine, prompt = driver.engine, tiny.prompt(77, 65)
    request_id = driver.submit(prompt, 5)
    publisher = engine.scheduler.publisher
    while not publisher.is_storing:
        assert not engine.is_idle
        engine.launch()
        engine.collect()
    assert not publisher.stores_under_way
    engine.reset_prefix_cache()
    assert not publisher.is_storing
    engine.stop(request_id, 0)
    driver.drain()
    assert restored(driver, prompt).cached == {"ram": 64}


@pytest.mark.parametrize(("length", "reply_length"), [(100, 28), (100, 29), (100, 100), (128, 1), (130, 3)])
def test_a_continued_chat_recomputes_at_most_a_block_beyond_what_is_new(model, length, reply_length):
    name, driver = model
    prompt = tiny.prompt(1000 + length + reply_length, length)
    known = prompt + driver.generate(prompt, reply_length, resume_points=[length - 5]).tokens
    reply = restored(driver, [*known, 1, 2, 3])
    assert reply.tokens == tiny.greedy(name, [*known, 1, 2, 3], 4)
    assert len(known) - reply.cached["ram"] <= 64


def test_the_snapshot_lies_within_the_tokens_that_a_stop_string_kept(model):
    _, driver = model
    prompt = tiny.prompt(1, 50)
    request_id = driver.submit(prompt, 200)
    tokens = driver.replies[request_id].tokens
    driver.run_until(lambda: len(tokens) > 82)
    driver.engine.stop(request_id, 75)
    driver.drain()
    assert restored(driver, prompt + tokens[:75] + [0] * 20).cached == {"ram": 64}


def test_questions_on_one_system_prompt_resume_at_the_fork_from_the_third_on(model):
    name, driver = model
    system = tiny.prompt(2, 330)
    prompts = [system + tiny.prompt(20 + index, 300) for index in range(4)]
    replies = [restored(driver, prompt) for prompt in prompts]
    assert [reply.cached for reply in replies] == [{}, {}, {"ram": 320}, {"ram": 320}]
    assert replies[-1].tokens == tiny.greedy(name, prompts[-1], 4)


def test_prompts_that_arrive_together_compute_their_common_prefix_once(model):
    name, driver = model
    system = tiny.prompt(3, 330)
    prompts = [system + tiny.prompt(30 + index, 70) for index in range(3)]
    replies = driver.generate_all(prompts, 4)
    assert sorted(sum(reply.cached.values()) for reply in replies) == [0, 320, 320]
    assert [reply.tokens for reply in replies] == [tiny.greedy(name, prompt, 4) for prompt in prompts]


def test_a_long_prompt_leaves_snapshots_on_its_way(model, monkeypatch):
    monkeypatch.setattr(snapshots, "PERIOD_BLOCKS", 4)
    _, driver = model
    prompt = tiny.prompt(4, 900)
    driver.generate(prompt, 1)
    assert restored(driver, prompt[:600] + [0] * 10).cached == {"ram": 512}


def test_a_missing_snapshot_shrinks_the_hit_to_the_one_before(model, monkeypatch):
    name, driver = model
    client = driver.engine.worker.offload.client
    store = client.store

    def without_the_last_snapshot(items, after, **options):
        kept = [item for item in items if item.group not in ("state", "sliding") or item.block != 5]
        return store(kept, after, **options)

    prompt = tiny.prompt(5, 400)
    with monkeypatch.context() as patch:
        patch.setattr(client, "store", without_the_last_snapshot)
        driver.generate(prompt, 1, resume_points=[130, 400])
    stops = driver.engine.stats().lookup_stops.get("no_snapshot", 0)
    reply = restored(driver, prompt)
    assert (reply.tokens, reply.cached) == (tiny.greedy(name, prompt, 4), {"ram": 128})
    assert driver.engine.stats().lookup_stops["no_snapshot"] == stops + 1


def test_a_prefix_split_between_the_device_and_kvd_at_every_boundary(model):
    name, driver = model
    prompt = tiny.prompt(6, 330)
    expected = tiny.greedy(name, prompt, 4)
    driver.generate(prompt, 1)
    for blocks in range(1, 5):
        restored(driver, prompt[: blocks * 64 + 1], 1)
        reply = driver.generate(prompt, 4)
        assert reply.tokens == expected
        assert reply.cached == {"gpu": blocks * 64, "ram": 320 - blocks * 64}


def test_only_windows_at_snapshots_are_stored_and_pages_behind_the_window_are_freed(kvd, monkeypatch):
    with running("gemma4", kvd, max_num_batched_tokens=64) as driver:
        client, stored, most = driver.engine.worker.offload.client, [], 0
        store = client.store
        monkeypatch.setattr(
            client, "store", lambda items, after, **options: stored.extend(items) or store(items, after, **options)
        )
        driver.submit(tiny.prompt(7, 1300), 4)
        while not driver.engine.is_idle:
            driver.turn()
            most = max(most, driver.engine.stats().units_in_use["sliding"])
    assert sorted(item.block for item in stored if item.group == "sliding") == [18, 19]
    assert most <= 6


def test_a_busy_chat_does_not_evict_a_paused_one():
    with running("qwen3_5") as driver:
        states = driver.pool("state")
        taken = [states.allocate() for _ in range(states.available - 6)]

        def turn(prompt):
            request_id = driver.submit(prompt, 2)
            driver.run_until(lambda: driver.engine.is_idle)
            return driver.replies[request_id]

        paused, busy = tiny.prompt(8, 100), tiny.prompt(9, 30)
        turn(paused)
        for index in range(12):
            busy += turn(busy).tokens + tiny.prompt(index, 70)
        assert turn(paused).cached == {"gpu": 64}
        assert len(taken) + states.available == states.units


def test_whatever_changes_the_numbers_changes_the_keys(kvd, tmp_path):
    prompt = tiny.prompt(10, 100)

    def cached(model="qwen3", salt="", **settings):
        with running(model, kvd, **settings) as driver:
            return driver.generate(prompt, 1, cache_salt=salt).cached

    assert cached() == {}
    copy = shutil.copytree(tiny.checkpoint("qwen3"), tmp_path / "copy")
    assert cached(copy, max_model_len=500, max_num_seqs=2) == {"ram": 64}
    assert cached(salt="someone") == {}
    assert cached(dtype="bfloat16") == {}
    assert cached(kv_cache_dtype="fp8") == {}
    assert cached(kv_cache_dtype="fp8") == {"ram": 64}
    assert cached(quantization="fp8") == {}
    assert cached(load_format="dummy") == {}
    assert cached(load_format="dummy") == {"ram": 64}

    config = (copy / "config.json").read_text()
    (copy / "config.json").write_text(config.replace("1e-06", "1e-05"))
    assert cached(copy) == {}
    (copy / "config.json").write_text(config)
    weights = load_file(copy / "model.safetensors")
    weights["model.norm.weight"][0] += 1
    save_file(weights, copy / "model.safetensors")
    assert cached(copy) == {}


def test_models_take_turns_on_one_daemon_and_replicas_share_their_hits(kvd):
    prompt = tiny.prompt(11, 200)
    for name, cached in [("qwen3_5", {}), ("llama", {}), ("qwen3_5", {"ram": 192})]:
        with running(name, kvd) as one, running(name, kvd) as replica:
            assert one.generate(prompt).cached == cached
            reply = replica.generate(prompt, 4)
            assert (reply.tokens, reply.cached) == (tiny.greedy(name, prompt, 4), {"ram": 192})
