"""A machine with an NVIDIA driver never serves on its CPU unasked."""

import ctypes

import pytest
import torch

from inferd.config import EngineConfig
from inferd.engine.execution.place import Place, choose_device
from inferd.errors import StartupError
from kvd import cuda_driver
from tests.support.cuda_driver import pretend_driver

GPU = ["0000:17:00.0"]


@pytest.fixture(autouse=True)
def torch_finds_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def chosen(device):
    return choose_device(EngineConfig(model="m", device=device), Place()).type


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"gpus": GPU, "version": 12080, "torch_cuda": "13.0"}, "built for CUDA 13.0.* CUDA 12.8.* build for CUDA 12"),
        ({"gpus": GPU, "torch_cuda": None}, "built for the CPU alone.* build for CUDA 13"),
        ({"gpus": GPU, "version": 11080}, "CUDA 12 or later"),
        ({"gpus": [], "error": 803}, "CUDA error 803.*nvidia-smi"),
        ({"gpus": GPU}, "cannot use.*torch.cuda.init"),
    ],
)
def test_a_driver_that_torch_cannot_use_is_refused_with_the_remedy(monkeypatch, machine, words):
    pretend_driver(monkeypatch, **machine)
    for device in ("auto", "cuda"):
        with pytest.raises(StartupError, match=f"{words}.*--device cpu"):
            chosen(device)
    assert chosen("cpu") == "cpu"


def test_without_a_driver_the_cpu_serves_unless_a_gpu_was_asked_for(monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(f"no-{name}"))
    assert chosen("auto") == "cpu"
    with pytest.raises(StartupError, match="no NVIDIA driver"):
        chosen("cuda")


def test_the_toolkits_stub_is_no_driver(monkeypatch):
    pretend_driver(monkeypatch, [], error=34)
    assert chosen("auto") == "cpu"


def test_torchs_build_is_read_as_torch_reports_it():
    assert cuda_driver._torch_build() == (torch.__version__, torch.version.cuda)
