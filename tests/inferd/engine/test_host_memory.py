"""On a CPU, the engine and its private kvd share one memory limit."""

import pytest
import torch

from inferd.config import EngineConfig
from inferd.engine.execution.place import Place, usable_bytes
from shm import memory
from tests.support.sysfs import GIB, control_groups


@pytest.mark.parametrize(
    ("settings", "usable_gib"),
    [({}, 2.75), ({"kv_offloading_bytes": 2 * GIB}, 1.75), ({"kv_offloading_bytes": 0}, 4), ({"kvd_dir": "/kvd"}, 4)],
)
def test_the_plan_gets_what_the_control_group_and_the_pool_leave(tmp_path, monkeypatch, settings, usable_gib):
    monkeypatch.setattr(memory, "PROC", control_groups(tmp_path, "0::/", "/", "cgroup2", {"": {"memory.max": 4 * GIB}}))
    assert usable_bytes(EngineConfig(model="any", **settings), Place(), torch.device("cpu")) == usable_gib * GIB
