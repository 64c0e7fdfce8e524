"""Where a real daemon's pages lie, on however many nodes there are. tests/two_nodes.sh runs this on two."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from shm import numa
from tests.support.daemon.wire import DaemonProcess, SocketSpeaker, chain, unpack, wait_until

pytestmark = pytest.mark.skipif(not numa.can_bind(), reason="the NUMA system calls are not available here")
NODES = [node for node in numa.memory_nodes() if node in numa.allowed_nodes() and numa.node_cpus(node)]


def nodes_of(memory):
    pages = np.frombuffer(memory, np.uint8)
    pages[::4096].sum()  # The kernel reports only on pages that this process has mapped in.
    return set(numa.nodes_of_pages(pages.ctypes.data, len(pages)))


@pytest.mark.parametrize("hugetlbfs", [None, *filter(None, [os.environ.get("TEST_HUGETLBFS")])])
def test_each_node_has_an_arena_and_stores_go_to_the_clients_node(hugetlbfs):
    flags = ["--numa", "auto" if len(NODES) > 1 else str(NODES[0]), *(["--hugetlbfs", hugetlbfs] if hugetlbfs else [])]
    # On one node's CPUs, so that first touch alone would put every page there.
    cpus = set(numa.node_cpus(NODES[0])) & os.sched_getaffinity(0) or os.sched_getaffinity(0)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        DaemonProcess(
            Path(folder, "kvd"), *flags, ram=f"{8 * len(NODES)}M", preexec_fn=lambda: os.sched_setaffinity(0, cpus)
        ) as daemon,
    ):
        wait_until(lambda: all(path.stat().st_blocks * 512 >= 8 << 20 for path in daemon.directory.glob("segment-*")))
        assert [segment.node for segment in daemon.status().segments] == NODES
        for node in reversed(NODES):
            speaker, keys = SocketSpeaker(daemon.directory, node=node), chain(node, 20)
            assert [nodes_of(memory) for memory in speaker.memory] == [{each} for each in NODES]
            assert speaker.put(keys) == 20
            extents = [extent for *_, extents in unpack(speaker.lookup(keys).leased[0]) for extent in extents]
            places = [nodes_of(speaker.memory[segment][offset : offset + size]) for segment, offset, size in extents]
            assert len(places) >= 20 and all(place == {node} for place in places)
            speaker.close()


def test_the_kernel_names_a_devices_node():
    """Only tests/two_nodes.sh has a device on a second node. Elsewhere, an address without a device has no node."""
    address = os.environ.get("TEST_PCI_DEVICE_ON_NODE_1")
    assert numa.node_of_pci_device(address or "ffff:ff:1f.7") == (1 if address else None)
