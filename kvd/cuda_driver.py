"""What NVIDIA's driver says of this machine. Asking it makes no context, and so takes no GPU memory."""

import ctypes
import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path

_STUB_LIBRARY = 34
"""The error of the toolkit's stand-in for the driver, which is only there to link against."""
_OLDEST_MAJOR = 12


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str


@dataclass(frozen=True)
class Driver:
    major: int
    minor: int
    """Of the newest CUDA that it runs."""
    gpus: list[str]
    """Their PCI addresses."""
    error: int

    def __str__(self) -> str:
        return f"{len(self.gpus)} GPU{'s' * (len(self.gpus) != 1)}, with a driver for CUDA {self.major}.{self.minor}"

    def obstacle(self) -> Obstacle | None:
        """Why an engine in this Python environment could not use a GPU."""
        if not self.gpus:
            remedy = "check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*"
            return Obstacle(f"NVIDIA's driver finds no GPU (CUDA error {self.error})", remedy)
        if self.major < _OLDEST_MAJOR:
            return Obstacle(f"there is {self}", f"install a driver for CUDA {_OLDEST_MAJOR} or later")
        if (torch := _torch_build()) is None:
            return None
        version, cuda = torch
        # Within a major version, a program runs on the drivers of older minor versions too.
        if cuda is not None and int(cuda.partition(".")[0]) <= self.major:
            return None
        return Obstacle(
            f"torch {version} is built for {f'CUDA {cuda}' if cuda else 'the CPU alone'}, and there is {self}",
            f"install torch's build for CUDA {self.major}: "
            "`pip install uv && uv pip install --reinstall-package torch --torch-backend auto torch`",
        )


def find_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count, device, text = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
    error = library.cuInit(0) or library.cuDeviceGetCount(ctypes.pointer(count))
    if error == _STUB_LIBRARY:
        return None
    gpus = []
    for ordinal in range(count.value):
        library.cuDeviceGet(ctypes.pointer(device), ordinal)
        library.cuDeviceGetPCIBusId(text, len(text), device)
        gpus.append(text.value.decode())
    library.cuDriverGetVersion(ctypes.pointer(version))
    return Driver(version.value // 1000, version.value % 1000 // 10, gpus, error)


def _torch_build() -> tuple[str, str | None] | None:
    """The installed torch's version and its CUDA's, without the seconds that importing it takes."""
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        return None
    build = runpy.run_path(str(Path(package.origin).with_name("version.py")))
    return build["__version__"], build["cuda"]
