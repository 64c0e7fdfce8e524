"""Puts a whole job on its CUDA streams in one call that does not hold the GIL.

A job takes hundreds of driver calls. Made from Python, each would give up the GIL and then compete for it with the
engine's loop, slowing both. So a compiled loop calls the driver through function pointers.
"""

import ctypes
import platform
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from kvd.client.copying.pool import PIECE_BYTES

WARP_BYTES = 4096
_BLOCK_THREADS = 128
_BLOCK_BYTES = _BLOCK_THREADS // 32 * WARP_BYTES
_MAX_BATCH = 256
PART_FIELDS = 3
"""Those of `Part` in copy.cu."""

_FUNCTIONS = ("cuMemcpyAsync", "cuMemcpyBatchAsync_v2", "cuLaunchKernel", "cuEventRecord", "cuStreamWaitEvent")
_COPY, _COPY_BATCH, _LAUNCH, _RECORD, _WAIT = range(5)
# A staging buffer: its place, its two events, the stream of its DMA, and the event of the DMA before that.
_ADDRESS, _SIZE, _FILLED, _DRAINED, _DMA_STREAM, _FOLLOWS = range(6)


def driver_functions(driver: ctypes.CDLL) -> np.ndarray:
    """The addresses of the functions, with 0 for the batched copy where the driver is older than CUDA 13."""
    pointers = [ctypes.cast(getattr(driver, name, 0), ctypes.c_void_p) for name in _FUNCTIONS]
    if "microsoft" in platform.release():  # Under WSL2, batched copies from registered memory fault.
        pointers[_COPY_BATCH] = ctypes.c_void_p()
    return np.array([pointer.value or 0 for pointer in pointers], np.int64)


@intrinsic
def _call(_context: Any, function: Any, arguments: Any) -> Any:
    """Call a C function that takes integers and pointers, each passed as 64 bits, and returns a CUresult."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        words = [
            context.cast(builder, builder.extract_value(values[1], index), kind, types.int64)
            for index, kind in enumerate(arguments)
        ]
        prototype = ir.FunctionType(ir.IntType(32), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], prototype.as_pointer()), words)

    return types.int32(function, arguments), generate


@numba.njit(cache=True)
def _check(result: int) -> None:
    if result:
        raise RuntimeError("a call to the CUDA driver returned the error", result)


@numba.njit(cache=True)
def _copy_all(driver: Any, copies: Any, count: int, may_batch: bool, stream: int, attributes: Any) -> None:
    """`copies` has a row each of targets, sources and sizes."""
    if may_batch and count > 1:
        # Separate copies leave the link idle for about 3 us each, which is a tenth of the time for 1 MiB.
        table, row_bytes, first_index = copies.ctypes.data, 8 * _MAX_BATCH, attributes.ctypes.data + 24
        columns = (table, table + row_bytes, table + 2 * row_bytes)
        _check(_call(driver[_COPY_BATCH], (*columns, count, attributes.ctypes.data, first_index, 1, stream)))
    else:
        for index in range(count):
            _check(_call(driver[_COPY], (copies[0, index], copies[1, index], copies[2, index], stream)))


def scratch() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `enqueue` works in: its copies, their attributes, and the kernel's parameter list."""
    # A CUmemcpyAttributes for "read in stream order" and "prefer overlap with compute", then the index 0.
    attributes = np.array([1, 0, 0, 0, 0, 1, 0, 0], np.int32)
    return np.zeros((3, _MAX_BATCH), np.int64), attributes, np.zeros(1, np.int64)


@numba.njit("void(int64[:, ::1], uint64[:, ::1], uint64[:, ::1])", cache=True)
def fill_table(slots: Any, seeds: Any, table: Any) -> None:
    for row in range(len(slots)):
        for part, seed in enumerate(seeds[row]):
            number, slot = row * seeds.shape[1] + part, slots[row, part % slots.shape[1]]
            table[number, 0], table[number, 1], table[number, 2] = slot, seed, seed


@numba.njit(
    "int64(int64[::1], UniTuple(int64, 7), int64[:, ::1], int64, int64[::1], int64[:, ::1], boolean,"
    " Tuple((int64[:, ::1], int32[::1], int64[::1])))",
    nogil=True,
    cache=True,
)
def enqueue(driver: Any, handles: Any, ring: Any, turn: int, chunk: Any, spans: Any, pinned: bool, work: Any) -> int:
    """Returns the turn of the ring's next buffer. When the event `finished` passes, the table holds the checksums.
    `nearly` passes about one chunk before that.

    `ring` has a row for each staging buffer, with the columns `_ADDRESS` to `_FOLLOWS`.
    `chunk` is the kernel's argument, `Chunk` in copy.cu, whose first three fields are set here.
    """
    kernel, kernel_stream, after, nearly, finished, host_table, table_bytes = handles
    copies, attributes, parameters = work
    parameters[0] = chunk.ctypes.data
    device_table, is_load = chunk[3], chunk[8] != 0
    total_bytes = table_bytes // (8 * PART_FIELDS) * chunk[6]
    filler = drainer = ring[turn, _DMA_STREAM] if is_load else kernel_stream
    may_batch = pinned and driver[_COPY_BATCH] != 0
    _check(_call(driver[_COPY], (device_table, host_table, table_bytes, filler)))
    if after:
        _check(_call(driver[_WAIT], (kernel_stream, after, 0)))
    start = span = span_used = 0
    while start < total_bytes:
        staging, size = ring[turn, _ADDRESS], min(ring[turn, _SIZE], total_bytes - start)
        dma_stream = ring[turn, _DMA_STREAM]
        filler, drainer = (dma_stream, kernel_stream) if is_load else (kernel_stream, dma_stream)
        _check(_call(driver[_WAIT], (dma_stream, ring[turn, _FOLLOWS], 0)))
        for stream, wait_for, then_record in ((filler, _DRAINED, _FILLED), (drainer, _FILLED, _DRAINED)):
            ends = wait_for == _FILLED and start + size == total_bytes
            if ends and is_load:
                _check(_call(driver[_RECORD], (nearly, stream)))
            _check(_call(driver[_WAIT], (stream, ring[turn, wait_for], 0)))
            if ends and not is_load:
                # The checksums are complete. Behind the last DMA, they would wait for the next job's first as well.
                _check(_call(driver[_COPY], (host_table, device_table, table_bytes, stream)))
                _check(_call(driver[_RECORD], (nearly, stream)))
            if stream == kernel_stream:
                chunk[0], chunk[1], chunk[2] = staging, start, size
                shape = (-(-size // _BLOCK_BYTES), 1, 1, _BLOCK_THREADS, 1, 1, 0)
                _check(_call(driver[_LAUNCH], (kernel, *shape, stream, parameters.ctypes.data, 0)))
            else:
                done = count = 0
                while done < size:
                    pool = spans[span, 0] + span_used
                    length = min(size - done, spans[span, 1] - span_used, PIECE_BYTES - pool % PIECE_BYTES)
                    copies[0, count], copies[1, count] = (staging + done, pool) if is_load else (pool, staging + done)
                    copies[2, count] = length
                    count, done, span_used = count + 1, done + length, span_used + length
                    if span_used == spans[span, 1]:
                        span, span_used = span + 1, 0
                    if count == _MAX_BATCH or done == size:
                        _copy_all(driver, copies, count, may_batch, stream, attributes)
                        count = 0
            _check(_call(driver[_RECORD], (ring[turn, then_record], stream)))
        start += size
        turn = (turn + 1) % len(ring)
    if is_load:
        _check(_call(driver[_COPY], (host_table, device_table, table_bytes, drainer)))
    _check(_call(driver[_RECORD], (finished, drainer)))
    return turn
