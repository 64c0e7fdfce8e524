"""Hits from kvd's disk, alone and mixed with the faster tiers."""

import itertools
import shutil
import tempfile

import pytest

from kvd import protocol
from tests.support import tiny
from tests.support.engine import DEVICES, running
from tests.support.wire import DaemonProcess


@pytest.fixture
def daemon(tmp_path):
    flags = ["--disk", str(tmp_path / "disk"), "--disk-size", "256M"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, DaemonProcess(f"{folder}/kvd", *flags) as process:
        yield process


@pytest.mark.parametrize("device", DEVICES)
def test_a_prefix_split_across_all_three_tiers_at_every_boundary(daemon, device):
    prompt = tiny.prompt(1, 270)
    expected = tiny.greedy("qwen3_5", prompt, 4)
    with running("qwen3_5", daemon.directory, device=device) as driver:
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
    with running(name, daemon.directory) as driver:
        reply = driver.generate(chat, 4)
    assert (reply.tokens, reply.cached) == (tiny.greedy(name, chat, 4), {"disk": 320})
