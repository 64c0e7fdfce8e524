"""A stand-in for NVIDIA's driver, and for the build of torch beside it."""

import ctypes

from kvd import cuda_driver


class Library:
    """The calls of libcuda that `find_driver` makes."""

    def __init__(self, gpus, version, error):
        self.cuInit = lambda _: 0 if gpus else error
        self.cuDeviceGetCount = lambda count: count.__setitem__(0, len(gpus)) or 0
        self.cuDeviceGet = lambda device, ordinal: device.__setitem__(0, ordinal)
        self.cuDeviceGetPCIBusId = lambda text, _, device: setattr(text, "value", gpus[device.value].upper().encode())
        self.cuDriverGetVersion = lambda target: target.__setitem__(0, version)


def pretend_driver(monkeypatch, gpus, version=13000, torch_cuda="12.6", error=100):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: Library(gpus, version, error))
    monkeypatch.setattr(cuda_driver, "_torch_build", lambda: ("2.13.0", torch_cuda))
