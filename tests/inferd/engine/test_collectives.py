"""The ranks' process group: a slow start is reported, and NCCL works in a graph and lets the process end."""

import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from inferd.engine.execution import collectives
from inferd.engine.execution.place import Place
from tests.support.shared import ROOT

NCCL_ALONE = """
import os, torch, torch.distributed as dist
from inferd.engine.execution.collectives import join_group, leave_group
from inferd.engine.execution.graphs import GraphPool
from inferd.engine.execution.place import Place

join_group(dist.HashStore(), Place(), torch.device("cuda", 0))
x, gathered = torch.zeros(1024, device="cuda"), [torch.zeros(1024, device="cuda")]
with torch.cuda.stream(torch.cuda.Stream()):
    with GraphPool().capture() as graph:
        dist.all_reduce(x.add_(1))
        dist.all_gather(gathered, x)
    graph.replay()
    print(dist.get_backend(), gathered[0].unique().tolist(), flush=True)
leave_group()
os._exit(0)
"""


def test_a_first_collective_that_hangs_is_reported(monkeypatch, caplog):
    def hang_until_reported(tensor):
        deadline = time.monotonic() + 60
        while not caplog.records and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(collectives, "COMPLAINT_S", 0.01)
    monkeypatch.setattr(dist, "all_reduce", hang_until_reported)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    collectives.join_group(dist.HashStore(), Place(), torch.device("cpu"))
    collectives.leave_group()
    assert "Rank 0 of 1 still waits for the others in its first gloo collective" in caplog.text
    assert not dist.is_initialized()


@pytest.mark.gpu
def test_nccl_runs_in_a_graph_and_the_process_ends_while_that_lives(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'kernels'}", prepend=":")
    result = subprocess.run([sys.executable, "-c", NCCL_ALONE], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "nccl [2.0]" in result.stdout, result.stderr
