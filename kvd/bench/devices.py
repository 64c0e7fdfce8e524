"""Where the benchmark's engine keeps its cache, and the plain copy that is the ceiling there."""

import functools
import math
import time
from concurrent.futures import Future, wait
from typing import Any, Protocol

import numpy as np

from kvd.errors import KvdError

_CEILING_BYTES = 1 << 30
_SMALL_BYTES = 64 << 10


class Device(Protocol):
    name: str
    ceiling: str
    default_tokens: int
    least_pool_bytes: int

    def allocate(self, shape: tuple[int, ...]) -> Any:
        """A uint8 array of random bytes."""

    def ceiling_rate(self, *, is_load: bool) -> float:
        """Bytes a second of one plain copy, measured now."""

    def hold_up_s(self, transfer: Future[Any], *, is_load: bool) -> float | None:
        """The longest that the engine's own small copies in the same direction take until the transfer is done."""


class Cpu:
    name = "CPU"
    ceiling = "memcpy"
    default_tokens = 4096
    least_pool_bytes = 0

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._random.bit_generator.random_raw(math.prod(shape) // 8).view(np.uint8).reshape(shape)

    @functools.cached_property
    def _buffers(self) -> np.ndarray:
        return self.allocate((2, _CEILING_BYTES // 2))

    def ceiling_rate(self, *, is_load: bool) -> float:
        target, source = self._buffers
        start_s = time.perf_counter()
        np.copyto(target, source)
        return source.size / (time.perf_counter() - start_s)

    def hold_up_s(self, transfer: Future[Any], *, is_load: bool) -> float | None:
        return None


class Gpu:
    ceiling = "pinned copy"
    default_tokens = 32768
    least_pool_bytes = 4 << 30  # As behind a real engine. A smaller pool keeps no room ready for a store.

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        self.name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        self._noise = cupy.asarray(Cpu().allocate((1 << 24,)))
        self._host = cupy.cuda.PinnedMemory(_CEILING_BYTES)
        self._device = self.allocate((_CEILING_BYTES,))

    def allocate(self, shape: tuple[int, ...]) -> Any:
        try:
            array = self._cupy.empty(math.prod(shape), np.uint8)
        except MemoryError as error:
            raise KvdError(f"the GPU has too little free memory; try fewer --tokens ({error})") from None
        for start in range(0, array.size, self._noise.size):
            array[start : start + self._noise.size] = self._noise[: array.size - start]
        self._cupy.cuda.runtime.deviceSynchronize()
        return array.reshape(shape)

    def ceiling_rate(self, *, is_load: bool) -> float:
        return _CEILING_BYTES / self._copy_s(_CEILING_BYTES, is_load)

    def hold_up_s(self, transfer: Future[Any], *, is_load: bool) -> float | None:
        longest_s = 0.0
        while not wait([transfer], timeout=0.001).done:
            longest_s = max(longest_s, self._copy_s(_SMALL_BYTES, is_load))
        return longest_s

    def _copy_s(self, size_bytes: int, is_load: bool) -> float:
        runtime = self._cupy.cuda.runtime
        ends = (self._device.data.ptr, self._host.ptr)
        start_s = time.perf_counter()
        runtime.memcpyAsync(*(ends if is_load else ends[::-1]), size_bytes, runtime.memcpyDefault, 0)
        runtime.streamSynchronize(0)
        return time.perf_counter() - start_s


def open_device(choice: str) -> Device:
    """`choice` is auto, cpu or gpu."""
    if choice != "cpu":
        try:
            return Gpu()
        except (ImportError, RuntimeError) as error:
            if choice == "gpu":
                raise KvdError(f"cannot use a GPU, which needs the extra cu13 or cu12: {error}") from None
    return Cpu()
