import mmap
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from shm import numa
from tests.support.sysfs import GPU_ON_NO_NODE, GPU_ON_NODE_0, two_node_sysfs

needs_mbind = pytest.mark.skipif(not numa.can_bind(), reason="the NUMA system calls are not available here")
SIZE_BYTES = 64 * mmap.PAGESIZE


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "allowed_nodes", lambda: [0, 1, 2])
    monkeypatch.setattr(numa, "can_bind", lambda: True)
    return two_node_sysfs(tmp_path)


def mapped(file):
    pages = np.frombuffer(mmap.mmap(file, SIZE_BYTES), np.uint8)
    return pages, pages.ctypes.data


def policy_at(address):
    lines = Path("/proc/thread-self/numa_maps").read_text().splitlines()
    return [line.split()[1] for line in lines if int(line.split()[0], 16) <= address][-1]


def test_topology_is_read_from_sysfs(sysfs):
    assert numa.memory_nodes(sysfs) == [0, 1, 2]
    assert numa.node_cpus(1, sysfs) == [4, 5, 6, 7, 12, 13, 14, 15]
    assert numa.available_bytes(1, sysfs) == 200 << 30


@pytest.mark.parametrize(("setting", "nodes"), [("auto", [0, 1]), ("off", []), ("1", [1]), ("2, 0-1", [0, 1, 2])])
def test_the_setting_chooses_nodes(sysfs, setting, nodes):
    assert numa.choose_nodes(setting, sysfs) == nodes


@pytest.mark.parametrize("setting", ["", "all", "1-0", "0,,1", "-1", "0-99999999999"])
def test_a_malformed_setting_names_the_forms(sysfs, setting):
    with pytest.raises(ValueError, match="auto, off or a list"):
        numa.choose_nodes(setting, sysfs)


def test_nodes_outside_the_cpuset_are_not_used(sysfs, monkeypatch):
    monkeypatch.setattr(numa, "allowed_nodes", lambda: [1, 2])
    assert numa.choose_nodes("auto", sysfs) == []
    with pytest.raises(ValueError, match=r"names node 0.* 1,2"):
        numa.choose_nodes("0", sysfs)


def test_where_binding_is_forbidden_auto_does_without_and_a_list_is_refused(sysfs, monkeypatch):
    monkeypatch.setattr(numa, "can_bind", lambda: False)
    assert numa.choose_nodes("auto", sysfs) == []
    with pytest.raises(ValueError, match="CAP_SYS_NICE"):
        numa.choose_nodes("0,1", sysfs)


def test_a_kernel_without_numa_gets_one_unbound_arena(tmp_path):
    assert numa.choose_nodes("auto", tmp_path) == []


@pytest.mark.parametrize(
    ("bus_id", "node"),
    [
        (GPU_ON_NODE_0, 0),
        ("0000:9A:00.0", 1),
        ("00000000:9A:00.0", 1),
        (GPU_ON_NO_NODE, None),
        ("0000:77:00.0", None),
        ("../0000:18:00.0", None),
    ],
)
def test_a_gpu_is_on_its_bus_node(sysfs, bus_id, node):
    assert numa.node_of_pci_device(bus_id, sysfs) == node


@needs_mbind
def test_a_binding_stays_with_the_file_and_places_its_pages():
    for node in set(numa.memory_nodes()) & set(numa.allowed_nodes()):
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(SIZE_BYTES)
            _first, address = mapped(file.fileno())
            numa.bind(address, SIZE_BYTES, node)
            os.posix_fallocate(file.fileno(), 0, SIZE_BYTES)
            second, address = mapped(file.fileno())
            assert policy_at(address) == f"bind:{node}"
            assert numa.nodes_of_pages(address, SIZE_BYTES) == {}
            second[:] = 1
            assert numa.nodes_of_pages(address, SIZE_BYTES) == {node: 64}
            assert numa.nodes_of_pages(address, SIZE_BYTES, samples=8) == {node: 8}


@needs_mbind
def test_a_thread_policy_is_set_and_put_back():
    node = numa.allowed_nodes()[-1]
    _pages, address = mapped(-1)
    before = policy_at(address)
    with numa.allocating_on(node):
        assert policy_at(address) == f"bind:{node}"
    assert policy_at(address) == before


@needs_mbind
def test_binding_to_a_node_that_does_not_exist_is_an_error():
    _pages, address = mapped(-1)
    with pytest.raises(OSError, match="mbind"):
        numa.bind(address, SIZE_BYTES, numa.MAX_NODES - 1)
