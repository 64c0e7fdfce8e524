"""Control groups' limits, as each kind of host and container shows them."""

from pathlib import Path

import pytest

from shm import memory, segments
from tests.support.sysfs import GIB, control_groups

V2 = {"memory.max": 4 * GIB, "memory.stat": f"anon {GIB // 2}\nfile {3 * GIB}\nshmem {GIB // 2}"}
V1 = {"memory.limit_in_bytes": 4 * GIB, "memory.stat": f"rss 0\ntotal_rss {GIB // 2}\ntotal_shmem {GIB // 2}"}
HOSTS = {
    "a container with its own namespace": ("0::/", "/", "cgroup2", {"": V2}),
    "a service in a limited slice": (
        "0::/a.slice/b",
        "/",
        "cgroup2",
        {"a.slice": V2, "a.slice/b": {"memory.max": "max"}},
    ),
    "a throttled service": ("0::/b", "/", "cgroup2", {"b": V2 | {"memory.max": "max", "memory.high": 4 * GIB}}),
    "version 1": ("4:memory:/a\n0::/", "/", "cgroup", {"": {"memory.limit_in_bytes": 2**63 - 4096}, "a": V1}),
    "a container under version 1": ("4:cpu,memory:/docker/1f", "/docker/1f", "cgroup", {"": V1}),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_default_pool_is_a_quarter_of_what_the_limit_leaves(tmp_path, monkeypatch, host):
    monkeypatch.setattr(memory, "PROC", control_groups(tmp_path, *HOSTS[host]))
    monkeypatch.setattr(segments, "free_bytes", lambda _: 100 * GIB)
    assert memory.available_bytes() == 3 * GIB and segments.fitting_size(Path("/dev/shm")) == 3 * GIB // 4


def test_without_a_limit_the_machine_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PROC", control_groups(tmp_path, "0::/", "/", "cgroup2", {"": {"memory.max": "max"}}))
    assert memory.available_bytes() == 64 * GIB
