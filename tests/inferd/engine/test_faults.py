"""Damage, restarts and cancellations cost a recompute, and never an answer or a page."""

import numpy as np
import pytest

from inferd.engine.scheduling.sequence import Phase
from tests.support import tiny
from tests.support.engines.engine import DEVICES, running


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("group", "block", "cached"), [("attention", 3, 128), ("attention", 0, 0), ("state", 4, 128), ("mtp", 2, 320)]
)
def test_a_damaged_object_is_one_miss_and_is_stored_again(group, block, cached, device, kvd):
    prompt = tiny.prompt(10 * len(group) + block + 100 * (device == "cuda"), 330)
    expected = tiny.greedy("qwen3_5", prompt, 6)
    with running("qwen3_5", kvd, device=device, num_speculative_tokens=3) as driver:
        _, seq = driver.follow(prompt, 1, resume_points=[130, 330])
        driver.drain()
        driver.damage(kvd, seq, group, block)
        for tokens in (cached, 320):
            driver.poison()
            reply = driver.generate(prompt, 6)
            assert (reply.tokens, sum(reply.cached.values())) == (expected, tokens)
        assert driver.engine.stats().failed_loads == (group != "mtp")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("moment", ["lookup", "load", "store"])
def test_kvd_is_killed_and_caching_resumes(moment, device, daemon, monkeypatch):
    known, new = tiny.prompt(1, 400), tiny.prompt(2, 400)
    with running("qwen3_5", daemon.directory, device=device) as driver:
        client = driver.engine.worker.offload.client
        driver.generate(known, 1)
        driver.poison()
        call = getattr(client, moment)

        def and_kill(*arguments, **options):
            monkeypatch.undo()
            under_way = call(*arguments, **options)
            daemon.kill()
            return under_way

        monkeypatch.setattr(client, moment, and_kill)
        replies = driver.generate_all([known, new], 6)
        assert [reply.tokens for reply in replies] == [tiny.greedy("qwen3_5", prompt, 6) for prompt in (known, new)]
        driver.run_until(lambda: not driver.engine.stats().kvd_attached)

        daemon.start()
        driver.run_until(lambda: driver.engine.stats().kvd_attached)
        assert driver.generate(new, 1).cached == {"gpu": 384}  # This gives kvd what it missed.
        driver.poison()
        for prompt, before in zip((known, new), replies, strict=True):
            reply = driver.generate(prompt, 6)
            assert (reply.tokens, reply.cached) == (before.tokens, {"ram": 384})


@pytest.mark.parametrize("device", DEVICES)
def test_cancelling_in_any_phase_frees_everything(device, kvd):
    known = tiny.prompt(3, 200)
    with running("qwen3_5", kvd, device=device, max_num_batched_tokens=64) as driver:
        driver.generate(known, 1)
        moments = {
            "queued": lambda seq: True,
            "looking up": lambda seq: seq.lookup is not None,
            "loading": lambda seq: seq.phase is Phase.LOADING,
            "prefilling": lambda seq: seq.phase is Phase.PREFILL and seq.home.steps_in_flight,
            "storing": lambda seq: seq.stores_under_way,
            "decoding": lambda seq: seq.generated > 2,
        }
        for index, reached in enumerate(moments.values()):
            driver.poison()
            prompt = known + tiny.prompt(40 + index + 100 * (device == "cuda"), 250)
            request_id, seq = driver.follow(prompt, 50)
            driver.run_until(lambda: reached(seq))  # noqa: B023
            driver.engine.stop(request_id, 0)
            driver.drain()
            assert driver.generate(prompt, 4).tokens == tiny.greedy("qwen3_5", prompt, 4)


@pytest.mark.parametrize("device", DEVICES)
def test_nothing_is_kept_from_a_step_that_was_not_finite(device, kvd):
    healthy = [token or 1 for token in tiny.prompt(4, 200)]
    broken = [*healthy[100:], *healthy[:50], 0, *healthy]
    with running("qwen3_5", kvd, device=device, max_num_batched_tokens=128) as driver:
        embeddings = driver.engine.worker.space.model.vocabulary.embed.table
        sound = embeddings[0].clone()
        embeddings[0] = np.nan
        failed, fine = driver.generate_all([broken, healthy], 1, cache_salt=device, resume_points=[128, 1000])
        assert (failed.finish, failed.tokens, "not finite" in failed.error) == ("error", [], True)
        assert fine.tokens == tiny.greedy("qwen3_5", healthy, 1)
        embeddings[0] = sound
        driver.poison()
        assert driver.generate(broken, 1, cache_salt=device).cached == {"ram": 128}
