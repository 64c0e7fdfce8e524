"""One open safetensors file. The format's own library maps whole files, whereas loading wants threads and offsets."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import torch

from inferd.errors import StartupError
from inferd.weights.files import MAX_JSON_BYTES

DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Description(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True, slots=True)
class Entry:
    """Where one tensor lies."""

    file: "SafetensorsFile"
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Span(NamedTuple):
    file: "SafetensorsFile"
    offset_bytes: int
    size_bytes: int


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from error
        self.status = self.current_status()
        """As it was when the file was opened."""

    def close(self) -> None:
        self._file.close()

    def entries(self) -> list[Entry]:
        size_bytes = self.status.st_size
        header_bytes = int.from_bytes(self.read(0, 8), "little")
        if header_bytes > MAX_JSON_BYTES:
            hint = "; it is a Git LFS pointer, so run `git lfs pull`" if self.read(0, 8) == b"version " else ""
            raise StartupError(f"{self.path} ({size_bytes:,} bytes) is not a safetensors file{hint}")
        try:
            header = msgspec.json.decode(self.read(8, header_bytes), type=dict[str, msgspec.Raw])
            header.pop("__metadata__", None)
            described = {name: msgspec.json.decode(raw, type=_Description) for name, raw in header.items()}
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise StartupError(f"the header of {self.path} is not valid: {error}") from error
        data_start = 8 + header_bytes
        needed_bytes = data_start + max((tensor.data_offsets[1] for tensor in described.values()), default=0)
        if size_bytes < needed_bytes:
            raise self._truncated(needed_bytes)
        entries = []
        for name, tensor in described.items():
            start, end = tensor.data_offsets
            if tensor.dtype in DTYPES and end - start != math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize:
                raise StartupError(
                    f"{self.path} gives {name!r} {end - start:,} bytes, "
                    f"which does not fit {tensor.dtype} {list(tensor.shape)}"
                )
            entries.append(Entry(self, name, tensor.dtype, tensor.shape, data_start + start))
        return entries

    def read_into(self, buffer: memoryview, offset_bytes: int) -> None:
        done = 0
        while done < len(buffer):
            try:
                count = os.preadv(self._file.fileno(), [buffer[done:]], offset_bytes + done)
            except OSError as error:
                raise StartupError(f"cannot read {self.path}: {error.strerror}") from error
            if not count:
                raise self._truncated(offset_bytes + len(buffer))
            done += count

    def cache(self, offset_bytes: int, size_bytes: int) -> None:
        """Reads into the page cache, without a copy. `posix_fadvise` would stop at the device's read-ahead limit."""
        with open(os.devnull, "wb", buffering=0) as nowhere:
            os.sendfile(nowhere.fileno(), self._file.fileno(), offset_bytes, size_bytes)

    def current_status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def check_unchanged(self) -> None:
        now = self.current_status()
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise StartupError(f"{self.path} changed while it was being loaded")

    def read(self, offset_bytes: int, size_bytes: int) -> bytearray:
        data = bytearray(size_bytes)
        self.read_into(memoryview(data), offset_bytes)
        return data

    def _truncated(self, needed_bytes: int) -> StartupError:
        size_bytes = self.current_status().st_size
        return StartupError(f"{self.path} is truncated: it has {size_bytes:,} bytes and needs {needed_bytes:,}")
