"""Hits from kvd's disk, alone and mixed with the faster tiers."""

import dataclasses
import itertools
import shutil
import tempfile

import pytest

from inferd.engine.scheduling.pace import Work
from kvd import protocol
from tests.support import tiny
from tests.support.daemon.wire import DaemonProcess
from tests.support.engines.engine import DEVICES, running


@pytest.fixture
def daemon(tmp_path):
    flags = ["--disk", str(tmp_path / "disk"), "--disk-size", "256M"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, DaemonProcess(f"{folder}/kvd", *flags) as process:
        yield process


@pytest.mark.parametrize("device", DEVICES)
def test_a_prefix_split_across_all_three_tiers_at_every_boundary(daemon, device):
    prompt = tiny.prompt(1, 270)
    expected = tiny.greedy("qwen3_5", prompt, 4)
    with running("qwen3_5", daemon.directory, device=device, always_load_hits=True) as driver:
        driver.generate(prompt, 1, resume_points=[64, 128, 192, 256])
        daemon.ask(protocol.Flush())
        for on_device, in_ram in itertools.combinations_with_replacement(range(4), 2):
            daemon.ask(protocol.Evict(ram_only=True))
            for blocks in (in_ram, on_device):
                driver.poison()
                driver.generate(prompt[: blocks * 64 + 1], 1)
            reply = driver.generate(prompt, 4)
            blocks = {"gpu": on_device, "ram": in_ram - on_device, "disk": 4 - in_ram}
            assert (reply.tokens, reply.cached) == (expected, {tier: 64 * n for tier, n in blocks.items() if n})


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_chat_continues_from_disk_after_a_reboot(daemon, name):
    prompt = tiny.prompt(2, 300)
    with running(name, daemon.directory) as driver:
        chat = prompt + driver.generate(prompt, 30).tokens + tiny.prompt(3, 20)
    daemon.ask(protocol.Flush())
    daemon.kill()
    shutil.rmtree(daemon.directory)
    daemon.start()
    with running(name, daemon.directory, always_load_hits=True) as driver:
        reply = driver.generate(chat, 4)
    assert (reply.tokens, reply.cached) == (tiny.greedy(name, chat, 4), {"disk": 320})


def believe(driver, bytes_per_s):
    """Stops the scheduler's clock, at a moment when the disk has just read at this rate and a token takes 1 ms."""
    offload, costs = driver.engine.worker.offload, driver.engine.scheduler.costs
    speeds = [protocol.TierSpeed(protocol.DISK, bytes_per_s, age_s=0)]
    offload.report = lambda _: dataclasses.replace(type(offload).report(offload, 0), speeds=speeds, speeds_at_s=0)
    costs.learn_step = lambda work, seconds: None
    for tokens in [100, 1000] * 200:
        costs.learn_prefill(Work(tokens), tokens / 1000)


def test_a_hit_on_disk_is_loaded_or_computed_by_the_disks_speed_and_gives_the_same_answer(daemon):
    prompt = tiny.prompt(1, 270)
    expected = tiny.greedy("qwen3_5", prompt, 4)
    with running("qwen3_5", daemon.directory) as driver:
        assert [tokens for tokens, seconds in driver.engine.worker.timed_prefills if seconds > 0] == [32, 192]
        assert driver.generate(prompt, 4, resume_points=[128, 256]).tokens == expected
        for bytes_per_s, cached in [(1e12, {"ram": 128, "disk": 128}), (1, {"ram": 128})]:
            daemon.ask(protocol.Flush())
            daemon.ask(protocol.Evict(ram_only=True))
            believe(driver, 1e12)
            driver.poison()
            assert driver.generate(prompt[:129], 1).cached == {"disk": 128}
            believe(driver, bytes_per_s)
            driver.poison()
            reply = driver.generate(prompt, 4)
            assert (reply.tokens, reply.cached) == (expected, cached)
        assert driver.engine.stats().lookup_stops["slow_tier"] == 1
        assert driver.engine.worker.offload.client.speeds[0].bytes_per_s > 0


def test_a_waiting_requests_hit_is_in_ram_before_its_turn(daemon):
    prompt = tiny.prompt(1, 270)
    with running("qwen3_5", daemon.directory, max_num_seqs=1, always_load_hits=True) as driver:
        expected = driver.generate(prompt, 4).tokens
        daemon.ask(protocol.Flush())
        daemon.ask(protocol.Evict(ram_only=True))
        driver.poison()
        ahead, behind = driver.submit([1], 2000), driver.submit(prompt, 4)
        driver.run_until(lambda: driver.replies[ahead].tokens)
        driver.engine.scheduler._next_batch, next_batch = lambda: None, driver.engine.scheduler._next_batch
        driver.run_until(lambda: daemon.ask(protocol.GetStatus()).counters.get("promoted_objects_disk") == 5)
        assert driver.engine.stats().waiting == 1
        driver.engine.scheduler._next_batch = next_batch
        driver.engine.stop(ahead, 0)
        driver.drain()
        assert (driver.replies[behind].tokens, driver.replies[behind].cached) == (expected, {"disk": 256})
        assert daemon.ask(protocol.GetStatus()).counters["hit_blocks_ram"] == 4
