"""The admin commands against one real daemon with a disk tier."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from kvd import admin, protocol
from kvd.bench.shapes import SHAPES, Attention
from kvd.cli import bench, main
from kvd.client import Client
from tests.support.daemon.cache_engine import WAIT_S, CacheEngine, Prompt, in_place, restore
from tests.support.daemon.wire import DaemonProcess

OBJECT_BYTES = 64 << 10


def invoke(*arguments, code=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result.output


class Operator:
    def __init__(self, daemon):
        self.daemon = daemon

    def __call__(self, *arguments, code=0):
        return invoke(*arguments, "--dir", self.daemon.directory, code=code)

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code))

    def namespace(self, name):
        return next(info for info in self.json("ls") if info["name"] == name)


@pytest.fixture(scope="module")
def kvd(tmp_path_factory):
    disk = ["--disk", str(tmp_path_factory.mktemp("disk")), "--disk-size", "64M"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent, DaemonProcess(f"{parent}/kvd", *disk) as daemon:
        yield Operator(daemon)


@pytest.fixture
def engine(kvd, request):
    """An attached engine that has stored four objects in an otherwise empty daemon."""
    engine = CacheEngine("cpu", [Attention("kv", 2, 2, 64)], seed=len(request.node.name))
    engine.name, engine.prompt, engine.model = request.node.name, Prompt(4), f"org/{request.node.name}"
    kvd("evict", "--all")
    with Client(kvd.daemon.directory, engine.name, engine.groups, model=engine.model) as engine.client:
        assert engine.client.wait_attached(WAIT_S)
        assert engine.client.store(engine.prompt.items(kv=in_place(4))).result(WAIT_S) == 4
        assert kvd("flush") == "flushed\n"
        yield engine


def tiers(engine):
    match = engine.client.lookup(engine.prompt.chain).result(WAIT_S)
    match.release()
    return [protocol.TIER_NAMES[tier] for tier in match.tiers["kv"]]


def test_status_ls_and_clients_tell_what_the_daemon_holds(kvd, engine):
    match = engine.client.lookup(Prompt(8).chain).result(WAIT_S)
    status = kvd.json("status")
    assert [(tier["tier"], tier["objects"]) for tier in status["tiers"]] == [("ram", 4), ("disk", 4)]
    assert (status["pid"], status["payload_bytes"]) == (kvd.daemon.process.pid, 4 * OBJECT_BYTES)
    assert "ram 256.0 KiB 8.0 MiB 3.1% 4 ok" in " ".join(kvd("status").split())
    assert kvd.namespace(engine.name)["hit_rate"] == 0.5
    assert f"{engine.name} {engine.model} 4 256.0 KiB - no 50.0%" in " ".join(kvd("ls").split())
    assert [info["leased_objects"] for info in kvd.json("clients") if info["model"] == engine.model] == [4]
    assert engine.model in kvd("clients")
    match.release()


def test_top_shows_rates_since_the_last_screen(kvd, engine):
    first, second = map(json.loads, kvd("top", "-n", 2, "--interval", 0.05, "--json").splitlines())
    assert any(first["per_second"].values()) and not any(second["per_second"].values())
    assert kvd("top", "-n", 2, "--interval", 0.05).count(engine.model) == 2


def test_evict_takes_a_model_name_and_can_spare_the_disk(kvd, engine):
    evicted = kvd.json("evict", engine.model, "--ram-only")
    assert (evicted["objects"], evicted["size_bytes"], evicted["below"]) == (4, 4 * OBJECT_BYTES, {})
    assert tiers(engine) == ["disk"] * 4
    kvd("evict", engine.name)
    assert tiers(engine) == ["none"] * 4


def test_a_misspelt_or_missing_name_changes_nothing(kvd, engine):
    assert f"did you mean {engine.model!r}" in kvd("evict", engine.model[:-1], code=1)
    assert "either a NAMESPACE or --all" in kvd("evict", code=2)
    assert "either a NAMESPACE or --all" in kvd("evict", engine.name, "--all", code=2)
    assert "not a size" in kvd("quota", engine.name, "lots", code=2)
    assert "give a unit" in kvd("quota", engine.name, "64", code=2)
    with Client(kvd.daemon.directory, "twin", engine.groups, model=engine.model) as twin:
        assert twin.wait_attached(WAIT_S)
        assert "several namespaces" in kvd("evict", engine.model, code=1)
    assert tiers(engine) == ["ram"] * 4


def test_pins_and_quotas_are_set_and_lifted(kvd, engine):
    kvd("pin", engine.model)
    assert kvd.namespace(engine.name)["pinned"]
    kvd("unpin", engine.name)
    kvd("quota", engine.name, "128 KiB")
    info = kvd.namespace(engine.name)
    assert (info["pinned"], info["quota_bytes"], info["objects"]) == (False, 2 * OBJECT_BYTES, 2)
    kvd("quota", engine.name, "none")
    assert kvd.namespace(engine.name)["quota_bytes"] is None


def test_verify_drops_what_is_damaged_and_says_so(kvd, engine):
    assert kvd.json("verify") == {"checked": 8, "bad": 0}
    memory = np.memmap(kvd.daemon.directory / kvd.json("status")["segments"][0]["name"], np.uint8)
    memory[memory.tobytes().index(engine.objects("kv")[2].tobytes())] ^= 1
    assert "dropped 1 damaged" in kvd("verify", code=1)
    assert tiers(engine) == ["ram", "ram", "disk", "ram"]
    assert restore(engine.client, engine.prompt, kv=in_place(4)) == set()


def test_an_engines_names_cannot_control_the_terminal(kvd, engine):
    with Client(kvd.daemon.directory, "a\x1b[2J\nb", engine.groups, model="\x9b\u202e") as client:
        assert client.wait_attached(WAIT_S)
        for command in (["ls"], ["clients"], ["ls", "--json"]):
            output = invoke(*command, "--dir", kvd.daemon.directory, color=True)
            assert "[2J" in output and output.replace("\n", "").isprintable()


def test_the_directory_comes_from_the_environment_or_the_file(kvd, tmp_path):
    (tmp_path / "kvd.toml").write_text(f'dir = "{kvd.daemon.directory}"')
    assert "TIER" in invoke("status", env={"KVD_DIR": str(kvd.daemon.directory)})
    assert "TIER" in invoke("status", env={"KVD_CONFIG": str(tmp_path / "kvd.toml")})
    assert "cannot read" in invoke("status", "--config", tmp_path / "missing.toml", code=1)


@pytest.mark.parametrize("command", ["status", "top", "ls", "clients", "evict --all", "pin x", "flush", "verify"])
def test_a_command_fails_clearly_without_a_daemon(tmp_path, command):
    with tempfile.TemporaryDirectory() as directory:
        assert f"no kvd is running at {directory}" in invoke(*command.split(), "--dir", directory, code=1)


def test_status_gives_up_on_a_stalled_daemon(kvd, monkeypatch):
    monkeypatch.setattr(admin, "TIMEOUT_S", 0.2)
    kvd.daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert "has not answered" in kvd("status", code=1)
    finally:
        kvd.daemon.process.send_signal(signal.SIGCONT)


def test_status_imports_nothing_heavy(kvd):
    command = [sys.executable, "-X", "importtime", "-m", "kvd", "status", "--dir", str(kvd.daemon.directory)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "zmq" in imported and not imported & {"numpy", "numba", "tqdm", "asyncio", "kvd.daemon"}


def test_purge_frees_only_a_stopped_daemons_pool():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent, DaemonProcess(f"{parent}/kvd") as daemon:
        assert "stop it first" in Operator(daemon)("purge", code=1)
        daemon.kill()
        assert "no kvd is running" in Operator(daemon)("status", code=1)
        assert "MiB" in Operator(daemon)("purge")
        assert list(daemon.directory.iterdir()) == []


def test_doctor_fails_with_the_fix_when_the_pool_cannot_fit():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        checks = json.loads(invoke("doctor", "--dir", directory, "--ram", "1M", "--json"))
        assert checks and all(check["level"] != "error" for check in checks)
        output = invoke("doctor", "--dir", directory, "--ram", "900T", code=1)
        assert "error " in output and "fix: " in output


def test_bench_reports_its_ratios(monkeypatch):
    assert tuple(SHAPES) == bench.MODELS
    monkeypatch.setattr("kvd.bench.devices._CEILING_BYTES", 1 << 22)
    monkeypatch.setattr("kvd.bench.lookups._SAMPLES", 5)
    monkeypatch.setitem(SHAPES, "Gemma-4-31B", [Attention("global", 2, 2, 512), Attention("sliding", 5, 2, 256, 2)])
    arguments = "--device cpu --model gemma-4-31b --tokens 256 --rounds 1 --objects 10 --json"
    report = json.loads(invoke("bench", *arguments.split()))
    (copy,), lookups = report["copies"], report["lookups"]
    assert copy["size_bytes"] == 4 * (512 << 10) + 2 * (640 << 10)
    assert report["store_vs_ceiling"] == copy["store_rate"] / copy["store_ceiling"] > 0
    assert report["load_vs_ceiling"] == copy["load_rate"] / copy["load_ceiling"] > 0
    assert report["lookup_128k_vs_echo"] == lookups["lookup_s"] / lookups["echo_s"] > 0


def test_a_bench_that_cannot_fit_names_the_flag_to_lower(monkeypatch):
    monkeypatch.setattr("shm.segments.free_bytes", lambda _: 1 << 20)
    monkeypatch.setattr("kvd.client.private._FREEING_S", 0)
    assert "lower --tokens" in invoke("bench", "--device", "cpu", code=1)


def test_a_disk_folder_whose_name_is_not_utf_8_is_shown_with_escapes(tmp_path):
    disk = ["--disk", str(tmp_path / os.fsdecode(b"caf\xe9\x1b")), "--disk-size", "4M"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent, DaemonProcess(f"{parent}/kvd", *disk) as daemon:
        assert rf"{tmp_path}/caf\xe9\x1b" in Operator(daemon)("status")
