"""The tiers as an engine and an operator meet them: a real daemon, the client library and the command line."""

import contextlib
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvd import protocol
from kvd.bench.shapes import Attention, DeltaNet
from kvd.cli import main
from kvd.client import Client
from kvd.daemon.directory import purge
from kvd.protocol import DISK, NOWHERE, RAM, REMOTE
from tests.support.daemon.cache_engine import WAIT_S, CacheEngine, Prompt, in_place
from tests.support.daemon.valkey_servers import Cluster, Server
from tests.support.daemon.wire import DaemonProcess, wait_until

MIB = 1 << 20
# Blocks of 60 KiB and snapshots of 250 KiB; neither is whole pages.
SHAPES = [Attention("kv", layers=3, heads=4, head_dim=19), DeltaNet("state", 3, 8, key_heads=4, head_dim=48)]
MAX_BLOCKS = 128


class Machine:
    """A daemon with an engine attached. The engine stores from one memory and loads into another."""

    def __init__(self, stack, *flags, ram="4M", **popen):
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")), "kvd")
        self.daemon = stack.enter_context(DaemonProcess(directory, *map(str, flags), ram=ram, **popen))
        self.source, self.target = (CacheEngine("cpu", SHAPES, MAX_BLOCKS, seed) for seed in (0, 1))
        self.writer, self.reader = (
            stack.enter_context(contextlib.closing(Client(directory, "model", engine.groups)))
            for engine in (self.source, self.target)
        )
        self._wait_attached()

    def _wait_attached(self):
        wait_until(lambda: self.daemon.status().clients == 2 and self.writer.attached and self.reader.attached)

    def reboot(self):
        self.daemon.kill()
        wait_until(lambda: not self.writer.attached and not self.reader.attached)
        purge(self.daemon.directory)
        self.daemon.start()
        self._wait_attached()

    def kvd(self, *arguments):
        return CliRunner().invoke(main, [*arguments, "--dir", str(self.daemon.directory)])

    def store(self, prompt, blocks):
        """The blocks, and a snapshot after the last."""
        items = prompt.items(kv=in_place(blocks), state=in_place(blocks)[-1:])
        return sum(self.writer.store(items[at : at + 8]).result(WAIT_S) for at in range(0, len(items), 8))

    def flush(self):
        assert (result := self.kvd("flush")).exit_code == 0, result.output

    def empty_ram(self):
        assert isinstance(self.daemon.ask(protocol.Evict(ram_only=True)), protocol.Evicted)

    def resume(self, prompt, blocks):
        """The tiers of a whole hit, or None. Whatever arrives must be exactly what was stored."""
        match = self.reader.lookup(prompt.chain).result(WAIT_S)
        wanted = {"kv": in_place(blocks), "state": in_place(blocks)[-1:]}
        for buffer in self.target.buffers:
            buffer[:] = 0
        missing = self.reader.load(match, wanted).future.result(WAIT_S)
        for name, pairs in wanted.items():
            slots = [slot for block, slot in pairs if (name, block) not in missing]
            assert (self.target.objects(name)[slots] == self.source.objects(name)[slots]).all()
        whole = blocks in match.positions and not missing
        return {*match.tiers["kv"][:blocks], match.tiers["state"][blocks - 1]} if whole else None

    def counter(self, name):
        return self.daemon.status().counters[name]

    def assert_nothing_is_held(self):
        wait_until(lambda: (status := self.daemon.status()).leases == status.reserved_objects == 0)
        assert "Traceback" not in self.daemon.log.read_text()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_a_tiers_rate_is_known_before_its_first_hit_and_again_after_a_reboot(stack, tmp_path, tier):
    if tier == "disk":
        machine = Machine(stack, "--disk", tmp_path, "--disk-size", "16M")
    else:
        machine = Machine(stack, "--remote", stack.enter_context(contextlib.closing(Server(tmp_path))).url)

    def is_known():
        machine.reader.lookup(Prompt(2).chain).result(WAIT_S)
        return machine.reader.speeds[0].bytes_per_s > 0

    assert not is_known()
    machine.store(Prompt(33), 32)
    machine.flush()
    wait_until(is_known)
    machine.reboot()
    wait_until(is_known)
    assert machine.counter(f"{tier}_read_objects") == 0


def test_a_hit_twice_the_size_of_ram_outlives_a_reboot_on_two_drives(stack, tmp_path):
    machine = Machine(stack, "--disk", tmp_path / "a", "--disk", tmp_path / "b", "--disk-size", "16M", ram="3M")
    prompt = Prompt(MAX_BLOCKS + 1)
    assert machine.store(prompt, MAX_BLOCKS) == MAX_BLOCKS + 1
    machine.flush()
    assert machine.resume(prompt, MAX_BLOCKS) == {RAM, DISK}
    machine.reboot()
    assert machine.resume(prompt, MAX_BLOCKS) == {DISK}
    assert machine.counter("disk_read_bytes") > 2 * 3 * MIB and machine.counter("disk_written_objects") == 0
    assert all(tier.objects > 40 for tier in machine.daemon.status().tiers[1:])
    machine.assert_nothing_is_held()


def test_the_cap_holds_across_kills_in_the_midst_of_writing(stack, tmp_path):
    machine = Machine(stack, "--disk", tmp_path, "--disk-size", "2M", "--compression", "zstd")
    written_bytes = 0
    for run in range(3):
        for chat in range(6):
            machine.store(Prompt(17, salt=f"{run}/{chat}"), 16)
            assert sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in tmp_path.iterdir()) <= 2 * MIB
            if chat < 5:
                machine.flush()
        written_bytes += machine.counter("disk_written_bytes")
        machine.store(Prompt(17, salt=run), 16)
        machine.reboot()
    assert written_bytes > 16 * MIB
    machine.store(prompt := Prompt(9), 8)
    machine.flush()
    machine.empty_ram()
    assert machine.resume(prompt, 8) == {DISK}


def scribble(folder):
    with (folder / "kvd-data-0000").open("r+b") as file:
        for offset in range(5000, os.fstat(file.fileno()).st_size, 30_000):
            os.pwrite(file.fileno(), b"damage", offset)


def test_a_damaged_disk_costs_one_miss_and_a_full_one_a_counter(stack, tmp_path):
    folder = tmp_path / "disk"
    machine = Machine(stack, "--disk", folder, "--disk-size", "64M")
    damages = [
        (scribble, "disk_corrupt_objects"),
        (lambda folder: os.truncate(folder / "kvd-data-0000", 100_000), "disk_losses"),
        (shutil.rmtree, "disk_losses"),
    ]
    for number, (damage, counter) in enumerate(damages):
        machine.store(prompt := Prompt(9, salt=number), 8)
        machine.flush()
        machine.empty_ram()
        before = machine.counter(counter)
        damage(folder)
        if counter == "disk_losses":
            wait_until(lambda before=before: machine.counter("disk_losses") > before)
        assert machine.resume(prompt, 8) is None and machine.counter(counter) > before
        assert machine.store(prompt, 8) == 9
        wait_until(lambda: machine.kvd("flush").exit_code == 0)
        machine.empty_ram()
        assert machine.resume(prompt, 8) == {DISK}

    scribble(folder)
    assert machine.kvd("verify").exit_code != 0 and machine.kvd("verify").exit_code == 0
    machine.flush()
    machine.empty_ram()
    assert machine.resume(prompt, 8) == {DISK}, "the copies in RAM mend the disk"

    # A limit on file sizes is a full disk that needs no mount.
    pid, unlimited = machine.daemon.process.pid, resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (2 * MIB, unlimited))
    assert machine.store(Prompt(49, salt="full"), 48) == 49
    wait_until(lambda: machine.counter("disk_full_errors") and "is full" in machine.daemon.log.read_text())
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    wait_until(lambda: "has room again" in machine.daemon.log.read_text())
    machine.store(prompt := Prompt(49, salt="roomy"), 48)
    machine.flush()
    machine.empty_ram()
    assert machine.resume(prompt, 48) == {DISK}
    machine.assert_nothing_is_held()


STALLING_READS = """
import os, time
preadv = os.preadv
def stalling_preadv(*arguments):
    while os.path.exists(os.path.dirname(__file__) + "/stalled"):
        time.sleep(0.01)
    return preadv(*arguments)
os.preadv = stalling_preadv
"""


def test_a_stalled_disk_costs_one_miss_while_ram_goes_on_serving(stack, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALLING_READS)
    flags = "--disk", tmp_path, "--disk-size", "16M", "--disk-timeout", "2"
    machine = Machine(stack, *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    machine.store(prompt := Prompt(9), 8)
    wait_until(lambda: machine.kvd("flush").exit_code == 0)
    machine.empty_ram()
    (tmp_path / "stalled").touch()
    assert machine.resume(prompt, 8) is None
    wait_until(lambda: machine.counter("disk_stalls"))
    assert machine.reader.lookup(prompt.chain).result(WAIT_S).fork == 0
    assert machine.reader.speeds[0].backlog_bytes == 0
    assert machine.store(prompt, 8) == 9 and machine.resume(prompt, 8) == {RAM}
    assert machine.kvd("flush").exit_code != 0
    (tmp_path / "stalled").unlink()
    wait_until(lambda: machine.kvd("flush").exit_code == 0)
    machine.empty_ram()
    assert machine.resume(prompt, 8) == {DISK}
    machine.assert_nothing_is_held()


def test_a_bad_disk_copy_falls_through_to_the_remote_and_credentials_stay_secret(stack, tmp_path):
    server = stack.enter_context(contextlib.closing(Server(tmp_path / "server", password="hunter2")))
    machine = Machine(stack, "--disk", tmp_path, "--disk-size", "16M", "--remote", server.url, "--remote-timeout", "20")
    wait_until(lambda: machine.daemon.status().tiers[-1].healthy)
    machine.store(prompt := Prompt(9), 8)
    machine.flush()
    machine.empty_ram()
    scribble(tmp_path)
    assert machine.resume(prompt, 8) == {DISK} and machine.counter("promoted_objects_remote") == 9
    machine.flush()
    server.close()
    machine.empty_ram()
    assert machine.resume(prompt, 8) == {DISK} and machine.counter("promoted_objects_disk") == 9
    wait_until(lambda: machine.counter("remote_disconnects"))
    shown = machine.kvd("status").output + machine.kvd("status", "--json").output + machine.daemon.log.read_text()
    assert f"127.0.0.1:{server.port}" in shown and "hunter2" not in shown


def test_a_chat_moves_between_two_daemons_over_a_cluster_that_then_fails(stack, tmp_path):
    cluster = stack.enter_context(contextlib.closing(Cluster(tmp_path)))
    here, there = (Machine(stack, "--remote", node.url, "--remote-timeout", "20") for node in cluster.nodes[:2])
    wait_until(lambda: all(machine.daemon.status().tiers[-1].healthy for machine in (here, there)))
    prompt = Prompt(33)
    assert set(there.reader.lookup(prompt.chain).result(WAIT_S).tiers["kv"]) == {NOWHERE}
    here.store(prompt, 24)
    here.flush()
    assert there.resume(prompt, 24) == {REMOTE} and there.resume(prompt, 24) == {RAM}
    assert there.store(prompt, 32) == 9
    there.flush()
    assert there.counter("remote_written_objects") == 9
    assert here.resume(prompt, 32) == {RAM, REMOTE}

    there.empty_ram()
    client = cluster.nodes[2].client
    for name in list(client.scan_iter()):
        client.setrange(name, 9000, b"damage")
    assert there.resume(prompt, 32) is None and there.counter("remote_corrupt_objects") > 0
    there.store(prompt, 32)
    there.flush()
    here.empty_ram()
    assert here.resume(prompt, 32) == {REMOTE}

    cluster.nodes[0].close()
    here.empty_ram()
    assert here.resume(prompt, 32) is None and here.counter("remote_disconnects") > 0
    assert here.store(prompt, 32) > 0 and here.resume(prompt, 32) == {RAM}
    for machine in (here, there):
        machine.assert_nothing_is_held()
