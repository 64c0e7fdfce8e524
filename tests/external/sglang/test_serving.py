"""kvd under SGLang's real server on the CPU. The tiny models' weights are random."""

import os
import random
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvd import protocol
from kvd.tenants import tenant_id
from tests.support import tiny
from tests.support.daemon.wire import DaemonProcess, wait_until
from tests.support.engines.real_sglang import Launcher, Sglang, kvd_flags, write_tiny
from tests.support.engines.real_vllm import SMOLLM2

pytestmark = pytest.mark.timeout(1500)
PROMPT = tiny.prompt(1, 340)
HIT_TOKENS = 320


class Story:
    """One SGLang has answered a prompt and was killed. `sglang` is the next one."""

    def __init__(self, case, launcher, folder, kvd):
        self.case, self.launcher, self.folder, self.kvd = case, launcher, folder, kvd
        self.sglang = None
        self.model = SMOLLM2 if case.MODEL == "smollm2" else write_tiny(case.MODEL, folder / "model")
        with self.start("first") as first:
            self.cold = first.complete(PROMPT)
            first.empty_own_cache()
        assert self.cold.cached == 0
        self.sglang = self.start("second")

    def start(self, name, *more, model=None):
        clients = self.case.RANKS if self.sglang else 0
        wait_until(lambda: self.kvd.status().clients == clients)
        flags = [*kvd_flags(self.kvd.directory), "--tp-size", self.case.RANKS, *self.case.FLAGS.split(), *more]
        sglang = Sglang(self.launcher, model or self.model, flags, self.folder / f"{name}.log")
        wait_until(lambda: self.kvd.status().clients == clients + self.case.RANKS)
        return sglang

    def restart_kvd(self):
        self.kvd.kill()
        self.kvd.start()
        wait_until(lambda: self.kvd.status().clients == self.case.RANKS)

    def counters(self):
        return self.kvd.status().counters

    def assert_answers(self, from_storage, sglang=None):
        (sglang := sglang or self.sglang).empty_own_cache()
        answer = sglang.complete(PROMPT)
        assert (answer.tokens, answer.from_storage) == (self.cold.tokens, from_storage)
        # The rounding differs with where the prefill begins.
        assert answer.logprobs == pytest.approx(self.cold.logprobs, abs=1e-3)
        sglang.empty_own_cache()


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("launcher"))
    yield launcher
    launcher.close()


@pytest.fixture(scope="class")
def story(request, launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.cls.__name__)
    disk = "--disk", str(folder / "disk"), "--disk-size", "1G"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm, DaemonProcess(f"{shm}/k v*d", *disk, ram="256M") as kvd:
        story = Story(request.cls, launcher, folder, kvd)
        with story.sglang:
            yield story


class EveryModel:
    RANKS, FLAGS = 1, ""

    def test_a_prompt_hits_after_sglang_was_killed_and_counts_once(self, story):
        before = story.counters()
        story.assert_answers(HIT_TOKENS)
        change = {name: count - before[name] for name, count in story.counters().items()}
        assert change["lookups"] == 1 and change["hit_blocks_ram"] > 0 and change["stored_objects"] == 0

    def test_it_hits_after_kvd_was_killed_too(self, story):
        story.restart_kvd()
        story.assert_answers(HIT_TOKENS)

    def test_it_hits_from_disk(self, story):
        assert story.kvd.ask(protocol.Flush()) == protocol.Ok()
        story.kvd.ask(protocol.Evict(ram_only=True))
        before = story.counters()["hit_blocks_disk"]
        story.assert_answers(HIT_TOKENS)
        assert story.counters()["hit_blocks_disk"] > before

    def test_it_loads_the_rest_of_a_prompt_whose_start_sglang_has_itself(self, story):
        story.sglang.complete(PROMPT[:70], 1)
        answer = story.sglang.complete(PROMPT)
        assert (answer.tokens, answer.cached, answer.from_storage) == (story.cold.tokens, HIT_TOKENS, HIT_TOKENS - 64)

    def test_a_damaged_pool_costs_two_recomputes(self, story):
        story.kvd.ask(protocol.Evict())
        story.assert_answers(0)
        before = story.counters()["checksum_failures"]
        np.memmap(story.kvd.directory / story.kvd.status().segments[0].name, np.uint8)[-8::-4096] ^= 0x40
        # SGLang stops loading at the first pool that fails. With only one, it stores again once a lookup has missed.
        for _ in range(2):
            story.assert_answers(0)
        assert story.counters()["checksum_failures"] > before
        story.assert_answers(HIT_TOKENS)

    def test_an_absent_or_stalled_kvd_costs_a_recompute(self, story):
        os.kill(story.kvd.process.pid, signal.SIGSTOP)
        try:
            story.assert_answers(0)
        finally:
            story.kvd.kill()
        story.assert_answers(0)
        story.restart_kvd()
        story.assert_answers(HIT_TOKENS)

    def test_concurrent_cancels_leak_nothing(self, story):
        sglang, rng = story.sglang, random.Random(0)

        def cancel(wish):
            number, prompt, events = wish
            with sglang.open("/generate", sglang.body(prompt, 20, stream=True, rid=f"r{number}-")) as response:
                for _ in range(events):
                    response.readline()
                sglang.open("/abort_request", {"rid": f"r{number}-"}).close()

        story.kvd.ask(protocol.Flush())
        story.kvd.ask(protocol.Evict(ram_only=True))
        prompts = [PROMPT, *(PROMPT[:HIT_TOKENS] + tiny.prompt(seed, 70) for seed in (2, 3))]
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(cancel, [(number, rng.choice(prompts), rng.choice([0, 0, 1])) for number in range(8)]))
        # SGLang checks its own pools for leaks whenever it is idle, and exits if it finds one.
        story.assert_answers(HIT_TOKENS)
        wait_until(lambda: (status := story.kvd.status()).leases == status.reserved_objects == 0)


class TestSmolLM2(EveryModel):
    MODEL = "smollm2"

    def test_a_salt_keeps_tenants_apart_and_evicting_a_tenant_reaches_its_pages(self, story):
        def salted():
            story.sglang.empty_own_cache()
            return story.sglang.complete(PROMPT, 1, cache_salt="acme").from_storage

        assert [salted(), salted()] == [0, HIT_TOKENS]
        story.kvd.ask(protocol.EvictTenant(tenant_id("acme")))
        assert salted() == 0

    def test_sglangs_own_route_clears_kvd(self, story):
        story.sglang.complete(PROMPT, 1)
        story.assert_answers(HIT_TOKENS)
        story.sglang.open("/hicache/storage-backend/clear", {}).close()
        story.assert_answers(0)


class TestQwen(EveryModel):
    MODEL = "qwen3_5"

    def test_pages_without_a_state_do_not_hit(self, story):
        story.sglang.empty_own_cache()
        assert story.sglang.complete(PROMPT[:300], 1).from_storage == 0


class TestGemma(EveryModel):
    MODEL = "gemma4"

    def test_the_same_weights_hit_at_any_path_and_other_settings_miss(self, story):
        copy = shutil.copytree(story.model, story.folder / "copy")
        with story.start("copy", model=copy) as sglang:
            story.assert_answers(HIT_TOKENS, sglang)
        with story.start("other", "--json-model-override-args", '{"rms_norm_eps": 0.1}') as sglang:
            assert sglang.complete(PROMPT, 1).cached == 0

    def test_other_weights_at_the_same_path_miss_and_those_loaded_while_serving_store_nothing(self, story):
        write_tiny(self.MODEL, story.model, seed=1)
        with story.start("other weights") as sglang:
            other = sglang.complete(PROMPT)
            sglang.empty_own_cache()
        assert other.cached == 0 and other.tokens != story.cold.tokens

        story.sglang.open("/update_weights_from_disk", {"model_path": str(story.model)}).close()
        before = story.counters()["stored_objects"]
        assert story.sglang.complete(PROMPT) == other
        story.sglang.complete(tiny.prompt(4, 300), 1)
        story.sglang.empty_own_cache()
        assert story.counters()["stored_objects"] == before

    def test_pages_too_small_for_kvd_are_refused_at_the_start(self, story):
        with pytest.raises(AssertionError, match="kvd needs a --page-size of at least 16"):
            story.start("small pages", "--page-size", 1)


class TestTwoRanksWithAHostCacheInAnotherLayout(EveryModel):
    MODEL, RANKS = "gemma4", 2
    FLAGS = "--hicache-host-memory-mode cache --hicache-mem-layout layer_first"
