"""How much memory this process can still take, on the machine and within its control groups."""

import re
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
DEFAULT_POOL_SHARE = 4  # a pool without a given size takes at most this fraction of what is available

# For each version of control groups: the files that hold limits, and the lines of memory.stat that reclaim cannot free.
_VERSIONS = {
    "cgroup2": (("memory.max", "memory.high"), ("anon", "shmem")),
    "cgroup": (("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}


def read_number(path: Path, pattern: str = r"^(\d+)") -> int | None:
    """None if the file is missing or has no match."""
    match = re.search(pattern, _read(path), re.MULTILINE)
    return int(match[1]) if match else None


def available_bytes() -> int:
    """What the machine, and every control group around this process, can give without killing something."""
    available = 1024 * (read_number(PROC / "meminfo", r"^MemAvailable: +(\d+)") or 1 << 50)
    for version, group in _control_groups():
        limit_files, kinds = _VERSIONS[version]
        for limit in filter(None, (read_number(group / name) for name in limit_files)):
            kept = sum(read_number(group / "memory.stat", rf"^{kind} (\d+)") or 0 for kind in kinds)
            available = min(available, max(limit - kept, 0))
    return available


def _control_groups() -> Iterator[tuple[str, Path]]:
    """The version and the folder of this process's memory group, and of each visible group around it."""
    memberships = _read(PROC / "self/cgroup")
    for line in _read(PROC / "self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        version, *_, options = system.split()
        if version == "cgroup2":
            own = re.search(r"^0::(.*)$", memberships, re.MULTILINE)
        elif version == "cgroup" and "memory" in options.split(","):
            own = re.search(r"^\d+:[^:]*\bmemory\b[^:]*:(.*)$", memberships, re.MULTILINE)
        else:
            continue
        # A container may be given only its own branch of the tree, and still see its whole path.
        branch, mount_point = mount.split()[3:5]
        if own and Path(own[1]).is_relative_to(branch):
            group = Path(own[1]).relative_to(branch)
            yield from ((version, mount_point / level) for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
