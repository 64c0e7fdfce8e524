"""The copier for an engine whose cache lies on a GPU.

DMA moves large contiguous chunks between the pool and a small ring of staging buffers, and one kernel for each chunk
scatters or gathers the engine's pages and computes the checksums. A kernel that read host memory itself would need no
ring, but would take multiprocessors from the model for as long as the transfer lasts.
"""

import ctypes
import queue
import threading
import weakref
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from kvd.client.copying import enqueue
from kvd.client.copying.job import MAX_JOB_PARTS, Event, Job, Running
from kvd.client.groups import Layout
from shm import checksum, numa

CHUNK_BYTES = 32 << 20
RING_CHUNKS = 2
_TABLES = 8  # More than can be in use: two for loads from RAM, two for each fetching load, and two for stores.
_TABLE_BYTES = MAX_JOB_PARTS * enqueue.PART_FIELDS * 8
_REGISTER_PORTABLE = 1
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2


def _check(result: int) -> None:
    if result:
        raise RuntimeError(f"a call to the CUDA driver returned the error {result}")


class _Table:
    """A job's parts, as the kernel reads and completes them, and the events that end the job."""

    def __init__(self) -> None:
        self.host = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(_TABLE_BYTES), 0)
        self.rows = np.frombuffer(self.host, np.uint64, _TABLE_BYTES // 8).reshape(-1, enqueue.PART_FIELDS)
        self.device = cupy.cuda.Memory(_TABLE_BYTES)
        # The thread waits for these without the GIL. A stream callback would need the GIL, and can deadlock on it.
        # It sleeps until the last chunk and spins for that one, since waking takes up to a third of a chunk's time.
        self.nearly = cupy.cuda.Event(block=True, disable_timing=True)
        self.finished = cupy.cuda.Event(disable_timing=True)


class _Direction:
    """The ring and the streams for loads, or for stores.

    The kernels have a stream of their own, so the link stays busy while one runs. The DMAs take turns on two streams,
    each waiting for the one before: a single stream keeps the copy engine for as long as it has work queued, and the
    engine's own small copies would wait for the whole transfer.
    """

    def __init__(self, driver: ctypes.CDLL, *, is_load: bool) -> None:
        self.is_load = is_load
        self.lock = threading.Lock()
        self.turn = 0
        self.scratch = enqueue.scratch()
        self.kernel_stream = self._urgent_stream(driver)
        self.dma_streams = [self._urgent_stream(driver) for _ in range(RING_CHUNKS)]
        self._staging = cupy.cuda.Memory(CHUNK_BYTES * RING_CHUNKS)
        self._events = [[cupy.cuda.Event(disable_timing=True) for _ in range(2)] for _ in range(RING_CHUNKS)]
        rows = []
        for index, (filled, drained) in enumerate(self._events):
            address, stream = self._staging.ptr + index * CHUNK_BYTES, self.dma_streams[index]
            dma_before = self._events[index - 1][0 if is_load else 1]
            rows.append((address, CHUNK_BYTES, filled.ptr, drained.ptr, stream, dma_before.ptr))
        self.ring = np.array(rows, np.int64)

    def _urgent_stream(self, driver: ctypes.CDLL) -> int:
        """An urgent stream's kernels wait only for a free multiprocessor, not for the model's queue."""
        lowest, highest, stream = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
        _check(driver.cuCtxGetStreamPriorityRange(ctypes.byref(lowest), ctypes.byref(highest)))
        _check(driver.cuStreamCreateWithPriority(ctypes.byref(stream), _STREAM_NON_BLOCKING, highest))
        weakref.finalize(self, driver.cuStreamDestroy_v2, stream).atexit = False
        return stream.value or 0


class CudaCopier:
    def __init__(self, layouts: list[Layout]) -> None:
        devices = {
            runtime.pointerGetAttributes(int(row[2])).device for layout in layouts for row in layout.runs[[0, -1]]
        }
        if len(devices) != 1:
            raise ValueError(f"the groups of one client must lie on one GPU, not on {sorted(devices)}")
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._functions = enqueue.driver_functions(self._driver)
        self._tables: queue.SimpleQueue[_Table] = queue.SimpleQueue()
        self._context = ctypes.c_void_p()
        with cupy.cuda.Device(devices.pop()) as device:
            self._runs = [cupy.asarray(layout.runs) for layout in layouts]
            _check(self._driver.cuCtxGetCurrent(ctypes.byref(self._context)))
            self._kernel = _compile()
            self._loads = _Direction(self._driver, is_load=True)
            self._stores = _Direction(self._driver, is_load=False)
            for _ in range(_TABLES):
                self._tables.put(_Table())
            cupy.cuda.get_current_stream().synchronize()
            node = numa.node_of_pci_device(device.pci_bus_id)
        self.node = -1 if node is None else node

    def enter_thread(self) -> None:
        _check(self._driver.cuCtxSetCurrent(self._context))
        # Whatever graph the engine may be capturing, this thread's calls have no part in it.
        _check(self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))))

    def pin(self, address: int, size_bytes: int) -> None:
        runtime.hostRegister(address, size_bytes, _REGISTER_PORTABLE)

    def unpin(self, address: int) -> None:
        runtime.hostUnregister(address)

    def load(self, job: Job, after: int | None) -> Running:
        return self._start(self._loads, job, after)

    def store(self, job: Job, after: int | None) -> Running:
        return self._start(self._stores, job, after)

    def mark_stores(self) -> Event:
        # Only the kernels read the engine's pages; the DMAs that follow them read the staging buffers.
        event = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(event.ptr, self._stores.kernel_stream)
        return event

    def make_wait(self, stream: int, event: Event) -> None:
        runtime.streamWaitEvent(stream, event.ptr)

    def _start(self, direction: _Direction, job: Job, after: int | None) -> Running:
        layout = job.layout
        table = self._tables.get()
        enqueue.fill_table(job.slots, job.seeds, table.rows)
        runs = self._runs[layout.index].data.ptr
        fields = (table.device.ptr, runs, len(layout.runs), layout.part_bytes, layout.local_parts, direction.is_load)
        chunk = np.array((0, 0, 0, *fields, layout.slots_per_object), np.int64)
        handles = (
            self._kernel.ptr,
            direction.kernel_stream,
            after or 0,
            table.nearly.ptr,
            table.finished.ptr,
            table.host.ptr,
            job.seeds.size * enqueue.PART_FIELDS * 8,
        )
        try:
            with direction.lock:
                direction.turn = enqueue.enqueue(
                    self._functions,
                    handles,
                    direction.ring,
                    direction.turn,
                    chunk,
                    job.spans,
                    job.pinned,
                    direction.scratch,
                )
        except RuntimeError:
            for stream in (direction.kernel_stream, *direction.dma_streams):
                self._driver.cuStreamSynchronize(ctypes.c_void_p(stream))
            self._tables.put(table)
            raise

        def finish() -> np.ndarray:
            try:
                table.nearly.synchronize()
                sums = table.rows[: job.seeds.size, 2]
                table.finished.synchronize()
                return sums.copy().reshape(job.seeds.shape)
            finally:
                self._tables.put(table)

        return finish


def _compile() -> Any:
    constants = {
        "STEP": f"{checksum.STEP}ULL",
        "MULTIPLIER": f"{checksum.MULTIPLIER}ULL",
        "WARP_BYTES": enqueue.WARP_BYTES,
    }
    options = tuple(f"-D{name}={value}" for name, value in constants.items())
    return cupy.RawKernel(Path(__file__).with_name("copy.cu").read_text(), "move_chunk", options).kernel
