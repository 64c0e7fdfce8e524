"""The files that hold the payload: one for each NUMA node, reserved and locked piece by piece."""

import contextlib
import ctypes
import errno
import mmap
import os
import re
from pathlib import Path

from shm import memory, numa
from shm.errors import PoolError
from shm.headers import PAGE_BYTES

_NAME = re.compile(r"segment-(0|[0-9]{1,3}-node[0-9]{1,4})")
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)


def mount_of(path: Path) -> tuple[str, list[str]]:
    """The type and the options of the file system that holds `path`."""
    device = os.stat(path).st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            fields = line.split(" - ", 1)[1].split()
            return fields[0], fields[-1].split(",")
    return "unknown", []


def free_bytes(directory: Path) -> int:
    """How much a pool in `directory` can still take."""
    system = os.statvfs(directory)
    free = system.f_bavail * system.f_frsize if system.f_blocks else 1 << 60
    if mount_of(directory)[0] == "hugetlbfs":
        counter = Path(f"/sys/kernel/mm/hugepages/hugepages-{system.f_bsize >> 10}kB/free_hugepages")
        return min(free, (memory.read_number(counter) or 0) * system.f_bsize)
    return min(free, memory.available_bytes())


def fitting_size(directory: Path) -> int:
    """A pool that leaves room for the rest of the machine, in whole MiB."""
    return min(free_bytes(directory) // 2, memory.available_bytes() // memory.DEFAULT_POOL_SHARE) >> 20 << 20


def check_room(directory: Path, size_bytes: int) -> None:
    free = free_bytes(directory)
    if size_bytes > free:
        raise PoolError(
            f"the pool needs {_bytes(size_bytes)} in {directory}, but only {_bytes(free)} are free; ask for a smaller "
            "pool, or make room (`mount -o remount,size=...`, or a container's --shm-size and memory limit)"
        )


def _bytes(count: int) -> str:
    return f"{count} bytes ({count / 2**30:.2f} GiB)"


def existing_segments(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if _NAME.fullmatch(path.name))


def file_of(segment: Path) -> Path:
    """The file on a hugetlbfs, for a link that `open_segments` made. For anything else, the path itself."""
    if segment.is_symlink() and re.fullmatch(rf"kvd-[0-9a-f]{{16}}-{segment.name}", segment.readlink().name):
        return segment.parent / segment.readlink()
    return segment


class Segment:
    """`reserved_bytes` from the start have pages behind them, so that touching those cannot fail."""

    def __init__(self, path: Path, size_bytes: int, node: int) -> None:
        self.path, self.size_bytes, self.node = path, size_bytes, node
        self._fd = os.open(file_of(path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o660)
        found = os.fstat(self._fd)
        self.kept_bytes = found.st_size  # what an earlier daemon may have filled
        self.reserved_bytes = found.st_size if found.st_blocks * 512 >= found.st_size else 0
        self.locked_bytes = 0
        self.page_bytes = os.fstatvfs(self._fd).f_bsize
        os.ftruncate(self._fd, size_bytes)
        self._mapping = mmap.mmap(self._fd, size_bytes)
        self.memory = memoryview(self._mapping)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self._mapping.madvise(mmap.MADV_DONTDUMP)
        kind, options = mount_of(path)
        self._advised = "huge=advise" in options
        transparent = self._advised or "huge=always" in options or "huge=within_size" in options
        self.huge_pages = "hugetlbfs" if kind == "hugetlbfs" else "transparent" if transparent else "off"
        if self._advised:
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        if node >= 0:
            numa.bind(self.address, size_bytes, node)

    def reserve_more(self, piece_bytes: int) -> None:
        """Raises OSError if the file system has filled up meanwhile."""
        start = self.reserved_bytes
        size_bytes = min(piece_bytes, self.size_bytes - start)
        with numa.allocating_on(self.node) if self.node >= 0 else contextlib.nullcontext():
            if self._advised:  # only a fault heeds the advice; if this fails, fallocate says why
                _libc.madvise(ctypes.c_void_p(self.address + start), ctypes.c_size_t(size_bytes), _MADV_POPULATE_WRITE)
            os.posix_fallocate(self._fd, start, size_bytes)
        self.reserved_bytes += size_bytes

    def lock_more(self, piece_bytes: int) -> None:
        """Raises OSError at the memlock limit. Huge pages of hugetlbfs are never swapped, and need no lock."""
        size_bytes = min(piece_bytes, self.reserved_bytes - self.locked_bytes)
        address = ctypes.c_void_p(self.address + self.locked_bytes)
        if self.huge_pages != "hugetlbfs" and _libc.mlock(address, ctypes.c_size_t(size_bytes)):
            code = ctypes.get_errno() or errno.ENOMEM
            raise OSError(code, os.strerror(code))
        self.locked_bytes += size_bytes


def open_segments(
    directory: Path, size_bytes: int | None, nodes: list[int], hugetlbfs: Path | None = None, spare_bytes: int = 0
) -> list[Segment]:
    """Open the pool, making or growing it as needed. Nothing is touched if that is refused.

    No `size_bytes` keeps the present size, or fits the machine. No `nodes` gives one unbound segment. With `hugetlbfs`,
    new files are made there and linked to. `spare_bytes` must stay free beside a new pool.
    """
    names = {f"segment-{index}-node{node}": node for index, node in enumerate(nodes)} or {"segment-0": -1}
    found = {path.name: path.stat() for path in existing_segments(directory) if path.exists()}
    purge = f"or give up its contents with `kvd purge --dir {directory}`"
    if found.keys() - names.keys():
        setting = ",".join(name.partition("-node")[2] for name in found) or "off"
        raise PoolError(f"the pool in {directory} was made for other NUMA nodes; start with --numa {setting}, {purge}")
    home = hugetlbfs or directory
    if hugetlbfs and mount_of(hugetlbfs)[0] != "hugetlbfs":
        raise PoolError(f"{hugetlbfs} is not on a hugetlbfs; mount one with `mount -t hugetlbfs none {hugetlbfs}`")
    if any(status.st_dev != home.stat().st_dev for status in found.values()):
        raise PoolError(f"the pool in {directory} was made with another --hugetlbfs; start as before, {purge}")

    present = max((status.st_size for status in found.values()), default=0) * len(names)
    unit = os.statvfs(home).f_bsize if hugetlbfs else PAGE_BYTES
    total = size_bytes or present or fitting_size(home)
    each = total // len(names) // unit * unit
    if each == 0:
        raise PoolError(f"a pool of {total} bytes is too small: each of {len(names)} segments needs {unit} or more")
    if each * len(names) < present:
        raise PoolError(
            f"{directory} holds a pool of {_bytes(present)}, which cannot shrink to {_bytes(total)}; "
            f"start with --ram {present} or more, {purge}"
        )
    missing = each * len(names) - sum(status.st_blocks * 512 for status in found.values())
    if missing > 0:
        check_room(home, missing + (0 if found or hugetlbfs else spare_bytes))
    for name in names.keys() - found.keys():
        (directory / name).unlink(missing_ok=True)  # a link whose file is gone
        if hugetlbfs:
            (directory / name).symlink_to(hugetlbfs / f"kvd-{os.urandom(8).hex()}-{name}")
    return [Segment(directory / name, each, node) for name, node in names.items()]


def remove_segments(directory: Path) -> int:
    """Returns the bytes that they took. The kernel frees those once no client maps them."""
    freed = 0
    for path in existing_segments(directory):
        with contextlib.suppress(FileNotFoundError):
            freed += file_of(path).lstat().st_blocks * 512
            file_of(path).unlink()
        path.unlink(missing_ok=True)
    return freed
