"""What differs from one card or driver to the next, with the card or the driver made up."""

import ctypes
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from inferd.config import EngineConfig
from inferd.engine.execution import place
from inferd.errors import StartupError
from kvd.client.copying import enqueue
from tests.support.shared import ROOT

GIB = 1 << 30
CUDA = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """A DGX Spark whose page cache holds most of its memory, until a test changes it."""
    properties = SimpleNamespace(name="GB10", major=12, minor=1, is_integrated=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20 * GIB, 120 * GIB))
    monkeypatch.setattr(place, "available_bytes", lambda: 116 * GIB)
    return properties


@pytest.mark.parametrize(
    ("settings", "pool_gib", "usable_gib"),
    [
        ({}, 4, 99.75),
        ({"kv_offloading_bytes": 30 * GIB}, 30, 73.75),
        ({"kv_offloading_bytes": 0}, 0, 104),
        ({"kvd_dir": "/kvd", "kv_offloading_bytes": 0}, 0, 104),
        ({"gpu_memory_utilization": 0.5}, 4, 51.75),
    ],
)
def test_a_card_that_shares_the_hosts_memory_has_one_budget(settings, pool_gib, usable_gib, card):
    config = EngineConfig(model="any", **settings)
    assert place.private_pool_bytes(config, CUDA) == pool_gib * GIB
    assert place.usable_bytes(config, place.Place(), CUDA) == pytest.approx(usable_gib * GIB, abs=1)


def test_a_card_with_memory_of_its_own_is_budgeted_apart(card):
    card.is_integrated = 0
    assert place.private_pool_bytes(EngineConfig(model="any"), CUDA) is None
    assert place.usable_bytes(EngineConfig(model="any"), place.Place(), CUDA) == 20 * GIB


def test_a_card_that_is_too_old_is_refused_and_a_newer_one_finds_the_environments_programs(card, monkeypatch):
    config = EngineConfig(model="any", kv_offloading_bytes=0, attention_backend="triton")
    monkeypatch.setenv("PATH", "/usr/bin")
    assert place.choose_device(config, place.Place()) == CUDA
    assert os.environ["PATH"] == f"/usr/bin:{os.path.dirname(sys.executable)}"
    card.name, card.major, card.minor = "Tesla T4", 7, 5
    with pytest.raises(StartupError, match=r"Tesla T4 has compute capability 7\.5, and inferd needs 8\.0"):
        place.choose_device(config, place.Place())


@pytest.mark.parametrize(("release", "batches"), [("6.8.0-generic", True), ("6.6.87.2-microsoft-standard-WSL2", False)])
def test_copies_are_not_batched_under_wsl2(release, batches, monkeypatch):
    monkeypatch.setattr(enqueue.platform, "release", lambda: release)
    driver = SimpleNamespace(**dict.fromkeys(enqueue._FUNCTIONS, ctypes.CDLL(None).getpid))
    assert [bool(address) for address in enqueue.driver_functions(driver)] == [True, batches, True, True, True]


@pytest.mark.parametrize(
    ("banner", "extras"),
    [
        ("CUDA Version: 12.8", "dev,cu12"),
        ("CUDA Version: 13.0", "dev,cu13"),
        ("CUDA UMD Version: 13.3", "dev,cu13"),
        ("", "dev"),
    ],
)
def test_make_installs_for_the_drivers_cuda(banner, extras, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '| NVIDIA-SMI 610.1   KMD Version: 610.1   {banner} |'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    command = [shutil.which("make"), "--dry-run", "--always-make", "venv"]
    commands = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert f"'.[{extras}]'" in commands
    assert ("--torch-backend auto" in commands) == extras.endswith("cu12")


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors", "mhz", "memory_mhz", "bus_bits", "tokens"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 2619, 5120, 128),
        ("NVIDIA H200", (9, 0), 132, 1980, 3201, 6016, 128),
        ("NVIDIA H20-3e", (9, 0), 78, 1980, 3201, 6016, 16),
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1410, 1593, 5120, 64),
        ("NVIDIA GeForce RTX 3090", (8, 6), 82, 1695, 9751, 384, 32),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, 10501, 384, 64),
        ("One that reports no memory clock", (12, 1), 48, 2400, 0, 0, 128),
    ],
)
def test_drafts_stop_where_the_cards_arithmetic_would_show(
    name, capability, multiprocessors, mhz, memory_mhz, bus_bits, tokens, card
):
    card.name, (card.major, card.minor), card.multi_processor_count = name, capability, multiprocessors
    card.clock_rate, card.memory_clock_rate, card.memory_bus_width = 1000 * mhz, 1000 * memory_mhz, bus_bits
    assert place.verified_tokens(CUDA) == tokens
