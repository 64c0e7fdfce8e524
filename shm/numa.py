"""NUMA topology from sysfs, and page placement through the kernel's own calls (no libnuma needed)."""

import ctypes
import errno
import mmap
import os
import platform
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SYSFS = Path("/sys")
MAX_NODES = 1024

_MPOL_BIND = 2
# glibc wraps none of these. The numbers are from asm/unistd_64.h and asm-generic/unistd.h.
_SYSTEM_CALLS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239, "move_pages": 279},
    "aarch64": {"mbind": 235, "get_mempolicy": 236, "set_mempolicy": 237, "move_pages": 239},
}
_NodeMask = ctypes.c_uint64 * (MAX_NODES // 64)
_MASK_BITS = MAX_NODES + 1  # the kernel reads one bit fewer than it is told
_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def parse_list(text: str) -> list[int]:
    """Reads the kernel's list syntax, such as `0-2,4`."""
    numbers: set[int] = set()
    for item in text.split(",") if text.strip() else []:
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", item.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{text!r} is not a list such as 0,1 or 0-3")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)


def memory_nodes(sysfs: Path = SYSFS) -> list[int]:
    """The nodes that have memory; empty on a kernel without NUMA."""
    return parse_list(_read(sysfs / "devices/system/node/has_memory"))


def node_cpus(node: int, sysfs: Path = SYSFS) -> list[int]:
    return parse_list(_read(sysfs / f"devices/system/node/node{node}/cpulist"))


def available_bytes(node: int, sysfs: Path = SYSFS) -> int:
    """The node's free memory and the file cache that the kernel would give up for us."""
    meminfo = _read(sysfs / f"devices/system/node/node{node}/meminfo")
    return 1024 * sum(map(int, re.findall(r" (?:MemFree|Active\(file\)|Inactive\(file\)): +(\d+) kB", meminfo)))


def allowed_nodes() -> list[int]:
    """The nodes on which this process's cpuset lets it allocate."""
    match = re.search(r"^Mems_allowed_list:(.*)$", _read(Path("/proc/self/status")), re.MULTILINE)
    return parse_list(match[1]) if match else list(range(MAX_NODES))


def can_bind() -> bool:
    """False without NUMA in the kernel, and in containers whose seccomp profile forbids the calls."""
    try:
        _call("mbind", 0, 0, 0, 0, 0, 0)
    except OSError:
        return False
    return True


def choose_nodes(setting: str, sysfs: Path = SYSFS) -> list[int]:
    """The nodes that get an arena under `--numa auto|off|LIST`. Empty means one arena, unbound."""
    if setting == "off":
        return []
    allowed = allowed_nodes()
    usable = [node for node in memory_nodes(sysfs) if node in allowed]
    if setting == "auto":
        # A node without CPUs is a GPU's own memory or a CXL expander: use it only when asked.
        nodes = [node for node in usable if node_cpus(node, sysfs)]
        return nodes if len(nodes) > 1 and can_bind() else []
    try:
        nodes = parse_list(setting)
    except ValueError:
        nodes = []
    if not nodes:
        raise ValueError(f"--numa takes auto, off or a list of nodes such as 0,1, not {setting!r}")
    for node in nodes:
        if node not in usable:
            choices = ",".join(map(str, usable)) or "none"
            raise ValueError(f"--numa names node {node}, but the nodes with memory that kvd may use are: {choices}")
    if not can_bind():
        raise ValueError("--numa needs the mbind system call, which is forbidden here; add CAP_SYS_NICE or use off")
    return nodes


def node_of_pci_device(bus_id: str, sysfs: Path = SYSFS) -> int | None:
    """The node of a device such as CUDA's `0000:3B:00.0` or NVML's `00000000:3B:00.0`, if the firmware says."""
    match = re.fullmatch(r"([0-9a-f]{1,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", bus_id.lower())
    if not match:
        return None
    node = _read(sysfs / f"bus/pci/devices/{int(match[1], 16):04x}:{match[2]}/numa_node").strip()
    return int(node) if node.isdigit() else None


def bind(address: int, size_bytes: int, node: int) -> None:
    """Makes pages not yet allocated in a mapping come from `node`.

    On tmpfs the policy stays with the file, so it also governs `fallocate` and other processes' faults.
    """
    mask = _mask(node)
    _call("mbind", address, size_bytes, _MPOL_BIND, ctypes.addressof(mask), _MASK_BITS, 0)


@contextmanager
def allocating_on(node: int) -> Iterator[None]:
    """Binds this thread's allocations. `fallocate` on hugetlbfs follows only this, not `bind`."""
    mode, previous, mask = ctypes.c_int(), _NodeMask(), _mask(node)
    _call("get_mempolicy", ctypes.addressof(mode), ctypes.addressof(previous), _MASK_BITS, 0, 0)
    _call("set_mempolicy", _MPOL_BIND, ctypes.addressof(mask), _MASK_BITS)
    try:
        yield
    finally:
        _call("set_mempolicy", mode.value, ctypes.addressof(previous), _MASK_BITS)


def nodes_of_pages(address: int, size_bytes: int, samples: int = 1024) -> dict[int, int]:
    """Counts evenly spread pages of a mapping by node, leaving out those that this process has not touched."""
    page_count = -(-size_bytes // mmap.PAGESIZE)
    count = min(samples, page_count)
    pages = (ctypes.c_void_p * count)(*(address + i * page_count // count * mmap.PAGESIZE for i in range(count)))
    nodes = (ctypes.c_int * count)()
    _call("move_pages", 0, count, ctypes.addressof(pages), 0, ctypes.addressof(nodes), 0)
    return dict(Counter(node for node in nodes if node >= 0))


def _mask(node: int) -> "ctypes.Array[ctypes.c_uint64]":
    if not 0 <= node < MAX_NODES:
        raise ValueError(f"NUMA node {node} is not between 0 and {MAX_NODES - 1}")
    mask = _NodeMask()
    mask[node // 64] = 1 << node % 64
    return mask


def _call(name: str, *arguments: int) -> None:
    number = _SYSTEM_CALLS.get(platform.machine(), {}).get(name)
    if number is None:
        raise OSError(errno.ENOSYS, f"{name}: not known on {platform.machine()}")
    if _libc.syscall(*(ctypes.c_ulong(value) for value in (number, *arguments))) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
