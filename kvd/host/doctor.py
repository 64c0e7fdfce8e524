"""The checks behind `kvd doctor`. They change nothing, and may run beside a daemon."""

import contextlib
import importlib.util
import mmap
import os
import re
import resource
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from kvd.cuda_driver import Driver, find_driver
from kvd.daemon.directory import check as check_pool_files
from kvd.errors import KvdError
from kvd.host import logind
from kvd.host.ownership import NotOurs
from kvd.settings import Disk, Settings
from kvd.sizes import format_size
from kvd.tiers.disk.folder import check as check_disk_files
from shm import numa, segments

_CAP_IPC_LOCK = 14


class Check(msgspec.Struct, frozen=True):
    name: str
    level: Literal["ok", "warning", "error"]  # with an error, `kvd serve` would not start or a tier would not work
    detail: str
    fix: str = ""


def run_checks(settings: Settings, sysfs: Path = numa.SYSFS) -> list[Check]:
    home = _nearest_existing(settings.hugetlbfs or settings.directory)
    present_bytes = _pool_bytes(settings.directory)
    pool_bytes = settings.ram_bytes or present_bytes or segments.fitting_size(home)
    driver = find_driver()
    checks = [
        _directory(settings.directory),
        _shared_memory(settings, home, pool_bytes, present_bytes),
        _memlock(settings, pool_bytes),
        _huge_pages(settings, home, sysfs),
        _numa(settings.numa, pool_bytes - present_bytes, driver.gpus if driver else [], sysfs),
    ]
    for disk in settings.disks:
        checks += _disk(disk)
    if not settings.disks:
        checks.append(Check("direct I/O", "ok", "no --disk is set, so the cache does not outlive a reboot"))
    if settings.remote:
        checks.append(_remote(settings.remote, settings.remote_timeout_s))
    return [*checks, _cuda(driver)]


def _directory(directory: Path) -> Check:
    existing = _nearest_existing(directory)
    if not existing.is_dir() or not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        fix = "run as its owner or join its group, or choose another --dir"
        return Check("directory", "error", f"{existing} is not a folder that this user may write to", fix)
    try:
        check_pool_files(directory)
    except (NotOurs, OSError) as error:
        return Check("directory", "error", str(error), "choose another --dir")
    if threat := logind.threat_to(directory):
        return Check("directory", "warning", *threat)
    if existing != directory:
        return Check("directory", "ok", f"{directory} will be made, closed to other users")
    if directory.stat().st_mode & 0o002:
        return Check("directory", "warning", f"every user may write to {directory}", f"chmod o= {directory}")
    return Check("directory", "ok", f"only its owner and group may write to {directory}")


def _shared_memory(settings: Settings, home: Path, pool_bytes: int, present_bytes: int) -> Check:
    name, kind, free_bytes = "shared memory", segments.mount_of(home)[0], segments.free_bytes(home)
    detail = f"a pool of {format_size(pool_bytes)}; {home} ({kind}) has {format_size(free_bytes)} free"
    detail += f" beside the present pool of {format_size(present_bytes)}" if present_bytes else ""
    if pool_bytes < present_bytes:
        return Check(name, "error", detail, "a pool cannot shrink: raise --ram, or empty it with `kvd purge`")
    if pool_bytes - present_bytes > free_bytes or not pool_bytes:
        fix = "lower --ram, or " + (
            "reserve more huge pages with `sysctl vm.nr_hugepages=N`"
            if settings.hugetlbfs
            else "make room with `mount -o remount,size=...`, or a container's --shm-size and memory limit"
        )
        return Check(name, "error", detail, fix)
    if kind not in ("tmpfs", "hugetlbfs"):
        return Check(name, "warning", detail, "use a --dir on a tmpfs, such as /dev/shm/kvd; copies are slow elsewhere")
    return Check(name, "ok", detail)


def _memlock(settings: Settings, pool_bytes: int) -> Check:
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]  # The daemon raises its soft limit to this.
    if settings.hugetlbfs:
        return Check("memlock", "ok", "pages of hugetlbfs are never swapped, and need no lock")
    if not settings.lock_memory:
        return Check("memlock", "ok", "locking is turned off")
    if limit_bytes < 0 or limit_bytes >= pool_bytes or _has_capability(_CAP_IPC_LOCK):
        return Check("memlock", "ok", f"the pool of {format_size(pool_bytes)} can be locked in RAM")
    return Check(
        "memlock",
        "warning",
        f"the limit is {format_size(limit_bytes)}, so the pool of {format_size(pool_bytes)} may be swapped out",
        "`ulimit -l unlimited` (see limits.conf), systemd's LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1",
    )


def _huge_pages(settings: Settings, home: Path, sysfs: Path) -> Check:
    name, (kind, options) = "huge pages", segments.mount_of(home)
    if settings.hugetlbfs:
        if kind == "hugetlbfs":
            return Check(name, "ok", f"hugetlbfs, with pages of {format_size(os.statvfs(home).f_bsize)}")
        fix = f"mount -t hugetlbfs none {settings.hugetlbfs}"
        return Check(name, "error", f"{settings.hugetlbfs} is not on a hugetlbfs", fix)
    switch = sysfs / "kernel/mm/transparent_hugepage/shmem_enabled"
    mode = re.search(r"\[(\w+)\]", switch.read_text()) if switch.exists() else None
    if mode is None or mode[1] == "deny":
        fix = f"`echo never > {switch}` lets each mount choose; or use --hugetlbfs" if mode else "use --hugetlbfs"
        return Check(name, "warning", "this kernel gives shared memory no transparent huge pages", fix)
    if mode[1] == "force" or {"huge=advise", "huge=always", "huge=within_size"} & set(options):
        return Check(name, "ok", f"{home} has transparent huge pages")
    mount = next(path for path in (home, *home.parents) if path.is_mount())
    fix = f"`mount -o remount,huge=advise {mount}`, or " if kind == "tmpfs" else ""
    detail = "the pool has small pages, which take longer to reserve and to register with a GPU"
    return Check(name, "warning", detail, fix + "use --hugetlbfs")


def _numa(setting: str, needed_bytes: int, gpus: list[str], sysfs: Path) -> Check:
    try:
        nodes = numa.choose_nodes(setting, sysfs)
    except ValueError as error:
        return Check("NUMA", "error", str(error), "use --numa auto")
    if not nodes:
        sockets = [node for node in numa.memory_nodes(sysfs) if numa.node_cpus(node, sysfs)]
        if len(set(sockets) & set(numa.allowed_nodes())) < 2:
            return Check("NUMA", "ok", "one node, so there is nothing to place")
        fix = "use --numa auto" if numa.can_bind() else "allow mbind, which in Docker takes --cap-add SYS_NICE"
        return Check("NUMA", "warning", f"there are {len(sockets)} nodes, but the pool is not bound to them", fix)
    share_bytes = needed_bytes // len(nodes)
    for node in nodes:
        if (available_bytes := numa.available_bytes(node, sysfs)) < share_bytes:
            detail = f"node {node} needs {format_size(share_bytes)} and has {format_size(available_bytes)}"
            return Check("NUMA", "error", detail, "lower --ram, or choose other nodes with --numa")
    for gpu in gpus:
        if (home := numa.node_of_pci_device(gpu, sysfs)) is not None and home not in nodes:
            return Check("NUMA", "warning", f"GPU {gpu} is on node {home}, which has no arena", f"add {home} to --numa")
    return Check("NUMA", "ok", f"one arena on each of the nodes {','.join(map(str, nodes))}")


def _disk(disk: Disk) -> Iterator[Check]:
    existing = _nearest_existing(disk.path)
    try:
        with contextlib.suppress(PermissionError):  # The daemon's files are closed even to its group.
            check_disk_files(disk.path)
        with tempfile.TemporaryFile(dir=existing) as probe:
            direct = _writes_directly(probe.fileno())
        system = os.statvfs(existing)
        room_bytes = system.f_bavail * system.f_frsize + sum(p.stat().st_blocks * 512 for p in disk.path.glob("kvd-*"))
    except NotOurs as error:
        yield Check("disk", "error", str(error), "choose another --disk")
        return
    except OSError as error:
        fix = "make the folder and give it to the user that runs kvd, or choose another --disk"
        yield Check("disk", "error", f"cannot write to {existing}: {error.strerror}", fix)
        return
    kind = segments.mount_of(existing)[0]
    detail = f"{disk.path} ({kind}) has room for {format_size(room_bytes)}; its cap is {format_size(disk.size_bytes)}"
    if kind == "tmpfs":
        yield Check("disk", "warning", detail, "a tmpfs takes RAM and is empty after a reboot: use a drive")
    elif room_bytes < disk.size_bytes:
        yield Check("disk", "warning", detail, "lower --disk-size, or kvd will fill the file system")
    else:
        yield Check("disk", "ok", detail)
    if direct:
        yield Check("direct I/O", "ok", f"works in {disk.path}")
    else:
        detail = f"{disk.path} refuses it, so kvd will copy through the page cache"
        yield Check("direct I/O", "warning", detail, "put the folder on ext4 or XFS")


def _writes_directly(descriptor: int) -> bool:
    from kvd.tiers.disk.files import set_direct

    try:
        with mmap.mmap(-1, mmap.PAGESIZE) as page:
            return set_direct(descriptor, True) and os.pwrite(descriptor, page, 0) == len(page)
    except OSError:
        return False


def _remote(url: str, timeout_s: float) -> Check:
    from kvd.tiers.remote.address import parse_address
    from kvd.tiers.remote.servers import Servers

    try:
        servers = Servers(parse_address(url), timeout_s)
    except KvdError as error:
        return Check("remote", "error", str(error), "correct the URL")
    servers.check()
    healthy = servers.healthy
    servers.close()
    if not healthy:
        fix = "start the server, or correct the URL's host, login and TLS options"
        return Check("remote", "error", servers.problem, fix)
    if any(usage.policy == "noeviction" for usage in servers.usages):
        fix = "set maxmemory, and maxmemory-policy allkeys-lru, on each node"
        return Check("remote", "warning", f"{servers.address} does not evict, so it will fill up", fix)
    return Check("remote", "ok", f"{servers.address} answers")


def _cuda(driver: Driver | None) -> Check:
    if driver is None:
        fix = "for a GPU, install NVIDIA's driver (in Docker, pass --gpus all)"
        return Check("CUDA", "warning", "no NVIDIA driver, so engines here copy on the CPU", fix)
    if obstacle := driver.obstacle():
        return Check("CUDA", "warning", obstacle.cause, obstacle.remedy)
    if importlib.util.find_spec("cupy") is None:
        fix = f"where the engine runs, install kvd's extra: pip install '.[cu{min(driver.major, 13)}]'"
        return Check("CUDA", "warning", f"{driver}, but no CuPy", fix)
    if importlib.util.find_spec("triton") and (missing := _missing_for_triton()):
        fix = "Triton builds a launcher at the first start: `apt install gcc python3-dev`, or the like"
        return Check("CUDA", "warning", f"{driver}, and CuPy, but no {' and no '.join(missing)}", fix)
    return Check("CUDA", "ok", f"{driver}, and CuPy")


def _missing_for_triton() -> list[str]:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    found = {"C compiler": any(map(shutil.which, compilers)), "Python.h": (headers / "Python.h").exists()}
    return [name for name, is_there in found.items() if not is_there]


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))


def _pool_bytes(directory: Path) -> int:
    try:
        return sum(path.stat().st_size for path in segments.existing_segments(directory))
    except OSError:
        return 0


def _has_capability(number: int) -> bool:
    """In a user namespace, root's capabilities do not lift limits."""
    effective = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    ids = Path("/proc/self/uid_map")
    unconfined = not ids.exists() or ids.read_text().split() == ["0", "0", "4294967295"]
    return unconfined and effective is not None and bool(int(effective[1], 16) >> number & 1)
