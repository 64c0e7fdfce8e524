"""Threads that carry bytes from files into tensors, through a few buffers that are pinned for a GPU."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import torch

from inferd.weights.safetensors_file import Span

# One reader reaches neither a fast disk's speed nor the page cache's.
READ_THREADS = 8
PIECE_BYTES = 8 << 20
_LEAST_PIECE_BYTES = 1 << 20


class Piece(NamedTuple):
    """At most `PIECE_BYTES` of whole stored rows, of which `columns` fill `target`."""

    spans: Sequence[Span]
    dtype: torch.dtype
    columns: range
    target: torch.Tensor


class _Buffer(NamedTuple):
    memory: torch.Tensor
    drained: torch.cuda.Event | None
    """Passes when the GPU has taken what the buffer last held."""


def piece_bytes(total_bytes: int) -> int:
    """The size of piece with which all threads end a tensor at about the same time."""
    pieces = READ_THREADS * (1 + total_bytes // (READ_THREADS * PIECE_BYTES))
    return min(PIECE_BYTES, max(_LEAST_PIECE_BYTES, -(-total_bytes // pieces)))


class Staging:
    """On a GPU, each thread reads into one buffer while its last one is being copied."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._threads = ThreadPoolExecutor(READ_THREADS, "read", self._enter_thread)
        self._buffers: SimpleQueue[_Buffer] = SimpleQueue()
        is_gpu = self._stream is not None
        for _ in range(2 * READ_THREADS if is_gpu else READ_THREADS):
            memory = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=is_gpu)
            self._buffers.put(_Buffer(memory, torch.cuda.Event() if is_gpu else None))

    def carry(self, pieces: Iterable[Piece]) -> None:
        """Waits for the files, but not for a GPU: the copies are in the caller's stream, before all its later work."""
        for carried in [self._threads.submit(self._carry, piece) for piece in pieces]:
            carried.result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._stream is not None:
            self._stream.synchronize()

    def _enter_thread(self) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)

    def _carry(self, piece: Piece) -> None:
        target, size_bytes = piece.target, sum(span.size_bytes for span in piece.spans)
        with torch.inference_mode(target.is_inference()):  # Threads do not inherit the caller's mode.
            if target.is_cpu and target.is_contiguous() and (target.dtype, target.nbytes) == (piece.dtype, size_bytes):
                _read(piece.spans, target.view(-1).view(torch.uint8))
                return
            buffer = self._buffers.get()
            try:
                if buffer.drained is not None:
                    buffer.drained.synchronize()
                _read(piece.spans, buffer.memory)
                values = buffer.memory[:size_bytes].view(piece.dtype).view(*target.shape[:-1], -1)
                values = values.to(target.device, non_blocking=True)
                if buffer.drained is not None:
                    buffer.drained.record(self._stream)
                target.copy_(values[..., piece.columns.start : piece.columns.stop])
            finally:
                self._buffers.put(buffer)


def _read(spans: Sequence[Span], memory: torch.Tensor) -> None:
    rest = memory.numpy().data
    for file, offset_bytes, size_bytes in spans:
        file.read_into(rest[:size_bytes], offset_bytes)
        rest = rest[size_bytes:]
