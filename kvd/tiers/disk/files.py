"""The files in one drive's folder. Every call here may block, so after opening only worker threads make them."""

import ctypes
import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from kvd.tiers.disk import folder
from kvd.tiers.stored import Damaged, window

FILE_BYTES = 256 << 30
"""The data is one address range, cut into files of this size."""

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_GROWTH_BYTES = 256 << 20
_MAX_BUFFERS = 1024  # IOV_MAX
_GROUPS, _GROUPS_DRAFT = "kvd-groups", "kvd-groups.new"
_MAX_GROUPS_BYTES = 64 << 20
_KEEP_SIZE, _PUNCH_HOLE, _ZERO_RANGE = 0x01, 0x02, 0x10  # modes of fallocate
_ZEROS = memoryview(mmap.mmap(-1, 1 << 20))
_libc = ctypes.CDLL(None, use_errno=True)


class DriveFiles:
    """Offsets, lengths and buffers of the data are whole pages, as direct I/O needs them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.direct = True
        self.data_bytes = 0
        """How much of the address range the file system has granted."""
        self._index_bytes = 0
        self._growing = threading.Lock()
        self._descriptors: dict[str, int] = {}
        self._lock = folder.take(path)
        self._device = path.stat().st_dev
        try:
            self._index_bytes = os.fstat(self._open("kvd-index")).st_size
            while self.data_bytes % FILE_BYTES == 0 and (path / _data_name(self.data_bytes)).exists():
                size_bytes = min(os.fstat(self._open(_data_name(self.data_bytes))).st_size, FILE_BYTES)
                self.data_bytes += size_bytes
                if not size_bytes:
                    break
        except OSError:
            self.close()
            raise

    def read_index(self, limit_bytes: int) -> bytes:
        with open(self._descriptors["kvd-index"], "rb", closefd=False) as file:
            return file.read(min(limit_bytes, self._index_bytes))

    def read_groups(self) -> bytes:
        try:
            with open(os.open(self.path / _GROUPS, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                return file.read(_MAX_GROUPS_BYTES)
        except FileNotFoundError:
            return b""

    def write_groups(self, data: bytes) -> None:
        """A power cut leaves the old list or the new one; after `sync`, the new one."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(self.path / _GROUPS_DRAFT, flags, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fdatasync(file.fileno())
        os.replace(self.path / _GROUPS_DRAFT, self.path / _GROUPS)

    def shrink(self, data_bytes: int, index_bytes: int) -> None:
        """Gives back whatever lies beyond these lengths."""
        self.data_bytes = min(self.data_bytes, data_bytes)
        self._index_bytes = min(self._index_bytes, index_bytes)
        os.ftruncate(self._descriptors["kvd-index"], self._index_bytes)
        for path in reversed(folder.data_files(self.path)):  # A kill in between must leave no gap in the numbers.
            keep_bytes = min(self.data_bytes - int(path.name[-4:]) * FILE_BYTES, FILE_BYTES)
            if keep_bytes > 0 or path.name in self._descriptors:
                os.ftruncate(self._descriptors[path.name], max(keep_bytes, 0))
            else:
                path.unlink()

    def write_index(self, offset: int, data: bytes) -> None:
        written = os.pwrite(self._descriptors["kvd-index"], data, offset)
        self._index_bytes = max(self._index_bytes, offset + written)
        if written < len(data):
            raise _error(errno.ENOSPC)

    def grow(self, needed_bytes: int, limit_bytes: int) -> None:
        """Makes the data at least `needed_bytes` long. Writes into allocated space run side by side; others queue."""
        if needed_bytes <= self.data_bytes:
            return
        with self._growing:
            if needed_bytes > self.data_bytes:
                ahead_bytes = min(self.data_bytes // 4, _MAX_GROWTH_BYTES) >> 20 << 20
                try:
                    self._allocate(min(needed_bytes + ahead_bytes, limit_bytes))
                except OSError:
                    self._allocate(needed_bytes)

    def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if not self._transfer(os.preadv, offset, buffers):
            raise Damaged("its file is cut short")

    def write(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if not self._transfer(os.pwritev, offset, buffers):
            raise _error(errno.ENOSPC)

    def zero(self, offset: int, length: int) -> None:
        """Makes these bytes read as zeros, without writing them where the file system can."""
        stop = min(offset + length, self.data_bytes)
        while offset < stop:
            descriptor, start = self._descriptors[_data_name(offset)], offset % FILE_BYTES
            length = min(stop - offset, FILE_BYTES - start)
            if not _fallocate(descriptor, _KEEP_SIZE | _ZERO_RANGE, start, length):
                if _fallocate(descriptor, _KEEP_SIZE | _PUNCH_HOLE, start, length):
                    _fallocate(descriptor, _KEEP_SIZE, start, length)  # If this fails, later writes will allocate.
                else:
                    self.write(offset, window([_ZEROS] * (length // len(_ZEROS) + 1), 0, length))
            offset += length

    def sync_data(self) -> None:
        for name, descriptor in list(self._descriptors.items()):
            if name != "kvd-index":
                os.fdatasync(descriptor)

    def sync_index(self) -> None:
        os.fdatasync(self._descriptors["kvd-index"])

    def sync(self) -> None:
        """Data first, so that no durable record names bytes that are not."""
        self.sync_data()
        self.sync_index()
        names = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(names)
        finally:
            os.close(names)

    def intact(self) -> bool:
        """False if a file was removed, replaced or cut. An open file outlives its name, so I/O would not tell."""
        with self._growing:
            sizes = {"kvd-index": self._index_bytes}
            for start in range(0, self.data_bytes, FILE_BYTES):
                sizes[_data_name(start)] = min(self.data_bytes - start, FILE_BYTES)
            for name, descriptor in self._descriptors.items():
                try:
                    found = os.stat(self.path / name)
                except (FileNotFoundError, NotADirectoryError):
                    return False
                if not os.path.samestat(found, os.fstat(descriptor)) or found.st_size < sizes.get(name, 0):
                    return False
            return True

    def start_anew(self) -> None:
        with self._growing:
            # Where a drive was mounted, its folder would now fill the file system below.
            if next(path for path in (self.path, *self.path.parents) if path.exists()).stat().st_dev != self._device:
                raise _error(errno.ENODEV)
            folder.check_newcomers(self.path, self._descriptors.values())
            if not self._lock.in_place:
                lock = folder.take(self.path)
                self._lock.close()
                self._lock = lock
            for name in self._descriptors:
                self._open(name)
            self.shrink(0, 0)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self._lock.close()

    def _open(self, name: str) -> int:
        descriptor = os.open(self.path / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if name != "kvd-index" and self.direct:
            self.direct = set_direct(descriptor, True)
        if (known := self._descriptors.setdefault(name, descriptor)) != descriptor:
            # Other threads may be using the number, so it must never come to mean an unrelated file.
            os.dup2(descriptor, known, inheritable=False)
            os.close(descriptor)
        return known

    def _allocate(self, size_bytes: int) -> None:
        while self.data_bytes < size_bytes:
            name, start = _data_name(self.data_bytes), self.data_bytes % FILE_BYTES
            descriptor = self._descriptors[name] if name in self._descriptors else self._open(name)
            length = min(size_bytes - self.data_bytes, FILE_BYTES - start)
            if os.fstat(descriptor).st_size < start:
                raise _error(errno.ESTALE)  # Growing would hide the cut from `intact`.
            # Not posix_fallocate: where the file system cannot allocate, that writes every block instead.
            if not _fallocate(descriptor, 0, start, length):
                code = ctypes.get_errno()
                os.ftruncate(descriptor, start + length if code == errno.EOPNOTSUPP else start)
                if code != errno.EOPNOTSUPP:
                    raise _error(code)
            self.data_bytes += length

    def _transfer(self, call: Callable[..., int], offset: int, buffers: Sequence[memoryview]) -> bool:
        total, done = sum(map(len, buffers)), 0
        while done < total:
            descriptor, start = self._descriptors[_data_name(offset + done)], (offset + done) % FILE_BYTES
            pieces = window(buffers, done, done + FILE_BYTES - start)[:_MAX_BUFFERS]
            try:
                moved = call(descriptor, pieces, start)
            except OSError as error:
                # Some file systems accept O_DIRECT and then refuse the transfer, or want larger blocks.
                if error.errno != errno.EINVAL:
                    raise
                self.direct = False
                set_direct(descriptor, False)
                moved = call(descriptor, pieces, start)
            if not self.direct:
                # The pool has these bytes already. This also starts their write-out.
                os.posix_fadvise(descriptor, start, moved, os.POSIX_FADV_DONTNEED)
            if moved < sum(map(len, pieces)):
                return False
            done += moved
        return True


def set_direct(descriptor: int, direct: bool) -> bool:
    """Turns direct I/O on or off. False if the file system refuses."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if direct else flags)
    except OSError:
        return False
    return True


def _fallocate(descriptor: int, mode: int, start: int, length: int) -> bool:
    """False if it failed, with the cause in `ctypes.get_errno`."""
    return not _libc.fallocate(descriptor, mode, ctypes.c_int64(start), ctypes.c_int64(length))


def _data_name(offset: int) -> str:
    return f"kvd-data-{offset // FILE_BYTES:04d}"


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
