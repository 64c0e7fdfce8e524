"""kvd under a real `vllm serve` on the CPU. The tiny models' weights are random.

Starts of vLLM are slow, so the tests of one class share two.
"""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import zmq

from kvd import protocol
from tests.support import tiny
from tests.support.daemon.wire import DaemonProcess, wait_until
from tests.support.engines import real_vllm
from tests.support.engines.real_vllm import Vllm, kvd_flags

pytestmark = pytest.mark.timeout(1500)
PROMPT_TOKENS = 300


class Setup(NamedTuple):
    model: str
    dtype: str
    flags: str
    hit_tokens: int
    """Of a prompt of `PROMPT_TOKENS`."""
    blocks_per_chunk: int = 1
    ranks: int = 1
    moves: bool = False
    """Whether the model lies elsewhere at the second start."""


class Story:
    """One vLLM has answered a prompt and was killed. `vllm` is the next one."""

    def __init__(self, setup, folder, kvd, launchers):
        self.setup, self.folder, self.kvd, self._markers = setup, folder, kvd, itertools.count(1000)
        is_tiny = self.setup.model != "smollm2"
        self.model = real_vllm.write_tiny(self.setup.model, folder / "model") if is_tiny else real_vllm.SMOLLM2
        self.prompt = tiny.prompt(1, PROMPT_TOKENS)
        with self.start("first", launchers[0] if is_tiny else real_vllm.in_build) as first:
            self.cold = first.complete(self.prompt)
            self.settle(first)
        assert self.cold.cached == 0
        if setup.moves:
            self.model = self.model.rename(folder / "moved")
        self.events = f"ipc://{kvd.directory}-events"
        events = f'{{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"{self.events}"}}'
        self.vllm = self.start("second", launchers[1], f"--kv-events-config '{events}'")

    def start(self, name, launcher, more=""):
        setup = self.setup
        flags = f"{kvd_flags(self.kvd.directory, setup.blocks_per_chunk)} {setup.flags} {more}"
        flags += f" --dtype {setup.dtype} --tensor-parallel-size {setup.ranks}"
        return Vllm(self.model, flags, self.folder / f"{name}.log", launcher)

    def settle(self, vllm=None):
        """Waits until the stores are on disk, and leaves vLLM no cache of its own."""
        vllm = vllm or self.vllm
        vllm.empty_own_cache()
        # Stores are done in order, so a later prompt's arrival shows that the earlier ones are in.
        marker = tiny.prompt(next(self._markers), 140)
        wait_until(lambda: (vllm.empty_own_cache(), vllm.complete(marker, 1).cached)[1])
        vllm.empty_own_cache()
        assert self.kvd.ask(protocol.Flush()) == protocol.Ok()

    def restart_kvd(self):
        self.kvd.kill()
        self.kvd.start()
        wait_until(lambda: self.kvd.status().clients == 1 + self.setup.ranks)

    def counters(self):
        return self.kvd.status().counters

    def assert_hits(self):
        self.vllm.empty_own_cache()
        answer = self.vllm.complete(self.prompt)
        assert (answer.tokens, answer.cached) == (self.cold.tokens, self.setup.hit_tokens)
        # The rounding differs with where the prefill begins.
        assert answer.logprobs == pytest.approx(
            self.cold.logprobs, abs=0.03 if self.setup.dtype == "bfloat16" else 1e-3
        )

    def assert_recomputes(self):
        self.vllm.empty_own_cache()
        assert self.vllm.complete(self.prompt) == self.cold


@pytest.fixture(scope="class")
def story(request, tmp_path_factory, launchers):
    folder = tmp_path_factory.mktemp(request.cls.__name__)
    disk = "--disk", str(folder / "disk"), "--disk-size", "1G"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm, DaemonProcess(f"{shm}/kvd", *disk, ram="256M") as kvd:
        story = Story(request.cls.SETUP, folder, kvd, launchers)
        with story.vllm:
            yield story


def kvd_says(story, *words):
    command = [sys.executable, "-m", "kvd", *words, "--dir", str(story.kvd.directory)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class EveryModel:
    def test_a_prompt_hits_after_vllm_was_killed_and_counts_once_on_both_sides(self, story):
        before, hits = story.counters(), story.vllm.metric("vllm:external_prefix_cache_hits_total")
        story.assert_hits()
        wait_until(lambda: story.vllm.metric("vllm:external_prefix_cache_hits_total") == hits + story.setup.hit_tokens)
        assert story.vllm.metric("vllm:kv_offload_load_bytes_total") > 0
        change = {name: count - before[name] for name, count in story.counters().items()}
        assert change["lookups"] == 1 and change["hit_blocks_ram"] == change["lookup_blocks"] > 0
        assert change["stored_objects"] == 0

    def test_it_hits_after_kvd_was_killed_too(self, story):
        story.restart_kvd()
        story.assert_hits()

    def test_it_hits_from_disk(self, story):
        story.kvd.ask(protocol.Evict(ram_only=True))
        before = story.counters()["hit_blocks_disk"]
        story.assert_hits()
        assert story.counters()["hit_blocks_disk"] > before

    def test_it_loads_the_rest_of_a_prompt_whose_start_vllm_has_itself(self, story):
        story.vllm.empty_own_cache()
        story.vllm.complete(story.prompt[:70], 1)
        answer = story.vllm.complete(story.prompt)
        assert (answer.tokens, answer.cached) == (story.cold.tokens, story.setup.hit_tokens)

    def test_a_damaged_pool_costs_one_recompute(self, story):
        story.assert_hits()
        story.settle()
        before = story.counters()["checksum_failures"]
        np.memmap(story.kvd.directory / story.kvd.status().segments[0].name, np.uint8)[-8::-4096] ^= 0x40
        story.vllm.empty_own_cache()
        assert story.vllm.complete(story.prompt)[:2] == story.cold[:2]
        assert story.counters()["checksum_failures"] > before
        story.settle()
        story.assert_hits()

    def test_an_absent_or_stalled_kvd_costs_a_recompute(self, story):
        os.kill(story.kvd.process.pid, signal.SIGSTOP)
        try:
            story.assert_recomputes()
        finally:
            story.kvd.kill()
        story.assert_recomputes()
        story.restart_kvd()
        story.assert_hits()

    def test_concurrent_cancels_leak_nothing(self, story):
        vllm, rng = story.vllm, random.Random(0)

        def cancel(wish):
            prompt, events = wish
            with vllm.open("/v1/completions", vllm.body(prompt, 100, stream=True)) as response:
                for _ in range(events):
                    response.readline()

        for round_ in range(3):
            vllm.empty_own_cache()
            story.kvd.ask(protocol.Evict(ram_only=True))
            prompts = [story.prompt, *(story.prompt[:130] + tiny.prompt(10 * round_ + n, 40) for n in range(2, 5))]
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(cancel, [(rng.choice(prompts), rng.choice([0, 0, 1, 3])) for _ in range(12)]))
        gauges = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
        story.settle()
        wait_until(lambda: not any(map(vllm.metric, gauges)))
        wait_until(lambda: (status := story.kvd.status()).leases == status.reserved_objects == 0)
        story.assert_hits()


class TestSmolLM2(EveryModel):
    SETUP = Setup("smollm2", "float32", "--block-size 32 --kv-cache-memory-bytes 256M", 256, blocks_per_chunk=4)

    def test_a_salt_keeps_tenants_apart_and_names_what_kvd_evicts(self, story):
        prompt = story.prompt[:140]
        assert story.vllm.complete(prompt, 1, cache_salt="acme").cached == 0
        story.settle()
        assert story.vllm.complete(prompt, 1, cache_salt="acme").cached == 128
        story.settle()
        assert json.loads(kvd_says(story, "evict", "--tenant", "acme", "--json"))["other_engines"] == 1
        assert story.vllm.complete(prompt, 1, cache_salt="acme").cached == 0
        story.assert_hits()

    def test_after_vllm_resets_its_external_cache_nothing_older_hits(self, story):
        story.vllm.empty_own_cache(and_kvds=True)
        story.assert_recomputes()
        story.settle()
        story.assert_hits()


class TestQwen(EveryModel):
    """Gated DeltaNet, with a hit that ends inside a block."""

    SETUP = Setup(
        "qwen3_5", "bfloat16", "--enable-prefix-caching --prefix-match-unit 16 --kv-cache-memory-bytes 32M", 288
    )


class TestQwenOnTwoRanks(EveryModel):
    SETUP = TestQwen.SETUP._replace(ranks=2, moves=True)


class TestGemma(EveryModel):
    """Sliding windows in blocks of 32 tokens, and global layers in blocks of 64."""

    SETUP = Setup("gemma4", "float32", "--block-size 32 --kv-cache-memory-bytes 8M", 256)

    def test_kv_events_follow_a_prompt_into_ram_onto_disk_and_out(self, story):
        prompt, seen = tiny.prompt(50, 70), []
        with zmq.Context() as context, context.socket(zmq.SUB) as socket:
            socket.subscribe(b"")
            socket.connect(story.events)

            def has(kind, **fields):
                story.vllm.complete([1], 1)  # vLLM sends events when it takes a step.
                while socket.poll(100):
                    seen.extend(msgspec.msgpack.decode(socket.recv_multipart()[2])[1])
                wanted = {"type": kind} | fields
                return next((event for event in seen if wanted.items() <= event.items()), None)

            wait_until(lambda: (story.vllm.empty_own_cache(), has("AllBlocksCleared"))[1])  # until it is subscribed
            story.vllm.complete(prompt, 1)
            hashes = wait_until(lambda: has("BlockStored", medium="CPU", token_ids=prompt[:64]))["block_hashes"]
            assert has("BlockStored", medium="GPU", block_hashes=hashes)
            story.kvd.ask(protocol.Flush())
            wait_until(lambda: has("BlockStored", medium="STORAGE", token_ids=prompt[:64]))
            assert not has("BlockRemoved", medium="CPU", block_hashes=hashes)
            story.kvd.ask(protocol.Evict(ram_only=True))
            wait_until(lambda: has("BlockRemoved", medium="CPU", block_hashes=hashes))
            assert not has("BlockRemoved", medium="STORAGE", block_hashes=hashes)

    def test_preempted_requests_give_the_tokens_that_they_give_alone(self, story):
        vllm, prompts = story.vllm, [tiny.prompt(seed, 190) for seed in range(100, 108)]
        with ThreadPoolExecutor(8) as threads:
            together = list(threads.map(lambda prompt: vllm.complete(prompt, 72).tokens, prompts))
        assert vllm.metric("vllm:num_preemptions_total") > 0
        story.kvd.kill()
        vllm.empty_own_cache()
        assert together == [vllm.complete(prompt, 72).tokens for prompt in prompts]
        story.restart_kvd()

    def test_other_weights_at_the_same_path_miss(self, story, launchers):
        story.assert_hits()
        real_vllm.write_tiny("gemma4", story.model, seed=1)
        with story.start("other", launchers[1]) as other:
            wait_until(lambda: story.kvd.status().clients == 4)
            answer = other.complete(story.prompt)
        assert answer.cached == 0 and answer.tokens != story.cold.tokens
