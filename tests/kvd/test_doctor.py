import contextlib
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kvd.host import doctor
from kvd.settings import Disk, Settings
from kvd.tiers.disk import files
from shm import numa, segments
from tests.support.cuda_driver import pretend_driver
from tests.support.daemon.valkey_servers import Server
from tests.support.sysfs import GPU_ON_NODE_0, GPU_ON_NODE_1, two_node_sysfs

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def check(directory, tmp_path, monkeypatch):
    """Runs the checks on a machine with two nodes and a GPU on each, and picks one by its name."""
    sysfs = two_node_sysfs(tmp_path / "sys")
    monkeypatch.setattr(numa, "allowed_nodes", lambda: [0, 1, 2])
    monkeypatch.setattr(numa, "can_bind", lambda: True)
    pretend_driver(monkeypatch, [GPU_ON_NODE_0, GPU_ON_NODE_1])

    def run(name, **settings):
        checks = doctor.run_checks(Settings(**{"directory": directory, "ram_bytes": MIB, **settings}), sysfs)
        assert all(bool(each.fix) == (each.level != "ok") for each in checks)
        [chosen] = [each for each in checks if each.name == name]
        return f"{chosen.level}: {chosen.detail}; {chosen.fix}"

    return run


def test_the_command_covers_each_topic_changes_nothing_and_fails_on_an_error(directory, tmp_path):
    command = [sys.executable, "-m", "kvd", "doctor", "--json", "--dir", directory / "kvd"]
    command += ["--disk", tmp_path / "disk", "--disk-size", "1M"]
    good, bad = (subprocess.run([*command, "--ram", ram], capture_output=True, text=True) for ram in ("1M", "900T"))
    names = [each["name"] for each in json.loads(good.stdout)]
    assert names == ["directory", "shared memory", "memlock", "huge pages", "NUMA", "disk", "direct I/O", "CUDA"]
    assert (good.returncode, bad.returncode) == (0, 1)
    assert not [*directory.iterdir(), *tmp_path.iterdir()]


def test_the_directory_must_be_a_private_folder(check, directory):
    assert check("directory").startswith("ok")
    directory.chmod(0o777)
    assert "chmod o=" in check("directory")
    (directory / "file").touch()
    assert check("directory", directory=directory / "file/kvd").startswith("error")


def test_a_pool_must_fit_beside_what_it_has_already(check, directory, monkeypatch):
    monkeypatch.setattr(segments, "free_bytes", lambda _: 64 * MIB)
    answer = check("shared memory", ram_bytes=100 * MIB)
    assert answer.startswith("error: a pool of 100.0 MiB") and "64.0 MiB free" in answer and "--shm-size" in answer
    with (directory / "segment-0").open("w") as file:
        file.truncate(50 * MIB)
    assert check("shared memory", ram_bytes=100 * MIB).startswith("ok")
    assert "kvd purge" in check("shared memory", ram_bytes=10 * MIB)


def test_a_low_memlock_limit_is_a_warning(check, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (0, 8 * MIB))
    monkeypatch.setattr(doctor, "_has_capability", lambda _: False)
    assert check("memlock").startswith("ok") and check("memlock", ram_bytes=GIB, lock_memory=False).startswith("ok")
    assert "LimitMEMLOCK" in check("memlock", ram_bytes=GIB)


def test_huge_pages_follow_the_mount(check, directory, monkeypatch):
    monkeypatch.setattr(segments, "mount_of", lambda _: ("tmpfs", ["rw"]))
    assert "mount -o remount,huge=advise /dev/shm" in check("huge pages")
    assert check("huge pages", hugetlbfs=directory).startswith("error")
    monkeypatch.setattr(segments, "mount_of", lambda _: ("tmpfs", ["rw", "huge=advise"]))
    assert check("huge pages").startswith("ok")


def test_arenas_must_fit_their_nodes_and_should_be_near_the_gpus(check, monkeypatch):
    assert check("NUMA").startswith("ok: one arena on each of the nodes 0,1")
    assert check("NUMA", ram_bytes=300 * GIB).startswith("error: node 0 needs 150.0 GiB and has 100.0 GiB")
    assert "is on node 1, which has no arena; add 1" in check("NUMA", numa="0")
    assert check("NUMA", numa="7").startswith("error") and check("NUMA", numa="off").startswith("warning")
    monkeypatch.setattr(numa, "can_bind", lambda: False)
    assert "SYS_NICE" in check("NUMA")


def test_a_disk_should_have_room_and_direct_io(check, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "mount_of", lambda _: ("ext4", []))
    assert check("disk", disks=(Disk(tmp_path, MIB),)).startswith("ok")
    assert "lower --disk-size" in check("disk", disks=(Disk(tmp_path, 1 << 60),))
    (tmp_path / "file").touch()
    assert check("disk", disks=(Disk(tmp_path / "file", MIB),)).startswith("error")
    monkeypatch.setattr(files, "set_direct", lambda *_: False)
    assert "page cache" in check("direct I/O", disks=(Disk(tmp_path, MIB),))


def test_the_remote_must_answer_and_should_evict(check, tmp_path):
    with contextlib.closing(Server(tmp_path, password="right-secret")) as server:
        assert "allkeys-lru" in check("remote", remote=server.url, remote_timeout_s=20)
        server.client.config_set("maxmemory-policy", "allkeys-lru")
        assert check("remote", remote=server.url, remote_timeout_s=20).startswith("ok")
        for url in (server.url.replace("right", "wrong"), server.url.replace("valkey", "http")):
            answer = check("remote", remote=url)
            assert answer.startswith("error") and "secret" not in answer


@pytest.mark.parametrize(
    ("gpus", "version", "advice"),
    [([], 13000, "nvidia-smi"), ([GPU_ON_NODE_0], 11080, "CUDA 12 or later"), ([GPU_ON_NODE_0], 12040, "[cu12]")],
)
def test_cuda_needs_a_gpu_a_recent_driver_and_cupy(check, monkeypatch, gpus, version, advice):
    pretend_driver(monkeypatch, gpus, version)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert advice in check("CUDA")


def test_a_missing_c_compiler_and_python_h_are_named(check, monkeypatch, tmp_path):
    pretend_driver(monkeypatch, [GPU_ON_NODE_0])
    find_spec = doctor.importlib.util.find_spec
    monkeypatch.setattr(doctor.importlib.util, "find_spec", lambda name: name == "cupy" or find_spec(name))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "but no C compiler and no Python.h" in check("CUDA")


@pytest.mark.parametrize("torch_cuda", ["13.0", None])
def test_a_torch_that_cannot_use_the_driver_is_a_warning(check, monkeypatch, torch_cuda):
    pretend_driver(monkeypatch, [GPU_ON_NODE_0], 12080, torch_cuda)
    assert check("CUDA").startswith("warning: torch 2.13.0 is built for") and "build for CUDA 12" in check("CUDA")


@pytest.mark.gpu
def test_a_real_gpu_is_found(directory):
    cuda = doctor.run_checks(Settings(directory))[-1]
    assert (cuda.name, cuda.level) == ("CUDA", "ok")
