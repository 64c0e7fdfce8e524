"""Reads a checkpoint into the kernel's page cache a layer ahead of the model.

The disk then goes on while a tensor is converted, and it reads a layer's thousands of small tensors in a few long runs.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from inferd.weights.names import part_of
from inferd.weights.safetensors_file import DTYPES, Entry, Span

_THREADS = 4
_STEP_BYTES = 16 << 20
_LAYER = re.compile(r"(.*?\.layers)\.(\d{1,9})\.")


class LayerPrefetcher:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "prefetch")
        self._unasked: dict[tuple[str, int], list[Entry]] = {}
        for name, entry in entries.items():
            if (layer := _layer_of(name)) and entry.dtype in DTYPES:
                self._unasked.setdefault(layer, []).append(entry)

    def note_read(self, name: str) -> None:
        if layer := _layer_of(name):
            for wanted in (layer, (layer[0], layer[1] + 1)):
                for file, offset_bytes, size_bytes in _runs(self._unasked.pop(wanted, ())):
                    for done in range(0, size_bytes, _STEP_BYTES):
                        self._threads.submit(file.cache, offset_bytes + done, min(_STEP_BYTES, size_bytes - done))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def _layer_of(name: str) -> tuple[str, int] | None:
    """Its stack and number. The embedding and the head are read first, so they count as the layer before the first."""
    if layer := _LAYER.match(name):
        return layer[1], int(layer[2])
    return ("model.layers", -1) if part_of(name) == "text" else None


def _runs(entries: Iterable[Entry]) -> Iterator[Span]:
    """Neighbours in a file are joined."""
    run = None
    for entry in sorted(entries, key=lambda entry: (id(entry.file), entry.offset_bytes)):
        if run and (run.file, run.offset_bytes + run.size_bytes) == (entry.file, entry.offset_bytes):
            run = Span(run.file, run.offset_bytes, run.size_bytes + entry.size_bytes)
            continue
        if run:
            yield run
        run = Span(entry.file, entry.offset_bytes, entry.size_bytes)
    if run:
        yield run
