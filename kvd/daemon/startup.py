"""Starts the daemon. All that can be refused is checked before the slow imports."""

import contextlib
import logging
import os
import resource
import signal
import threading

from kvd.admin import FIRST_START
from kvd.daemon.directory import HEADERS, claim
from kvd.daemon.populate import Populator
from kvd.errors import KvdError
from kvd.host import logind
from kvd.settings import Settings
from kvd.tiers.disk import folder as disk_folder
from shm import numa
from shm.errors import PoolError
from shm.segments import mount_of, open_segments
from shm.version import check_version

log = logging.getLogger(__name__)

_TABLE_BYTES = 1 << 20  # the header table's first records


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, from the main thread. The pool stays for the next daemon. Raises KvdError."""
    os.umask(0o007)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    try:
        with contextlib.ExitStack() as stack:
            _serve(settings, stack)
    except PoolError as error:
        raise KvdError(str(error)) from None
    except OSError as error:
        raise KvdError(f"cannot use {error.filename or settings.directory}: {error.strerror}") from None


def _serve(settings: Settings, stack: contextlib.ExitStack) -> None:
    directory = settings.directory.absolute()
    wake_fd = os.eventfd(0, os.EFD_NONBLOCK)  # never closed, as a thread stuck in a disk may still write to it
    stopping, compiling = threading.Event(), True

    def wake() -> None:
        os.eventfd_write(wake_fd, 1)

    def stop(*_: object) -> None:
        stopping.set()
        wake()
        if compiling:  # Nothing is half done yet, and nobody should have to wait for the compiler.
            raise SystemExit

    for number in (signal.SIGTERM, signal.SIGINT):
        stack.callback(signal.signal, number, signal.signal(number, stop))

    try:
        nodes = numa.choose_nodes(settings.numa)
    except ValueError as error:
        raise KvdError(str(error)) from None
    for disk in settings.disks:
        disk_folder.check(disk.path)
    lock = claim(directory)
    stack.callback(lock.close)
    check_version(directory / HEADERS)
    if not settings.hugetlbfs and mount_of(directory)[0] != "tmpfs":
        log.warning("%s is not on a tmpfs, so copies will be slow; use a --dir under /dev/shm or /run", directory)
    if threat := logind.threat_to(directory):
        log.warning("%s; %s", *threat)
    segments = open_segments(directory, settings.ram_bytes, nodes, settings.hugetlbfs, _TABLE_BYTES)
    populator = Populator(segments, settings.lock_memory, wake)
    populator.start()
    stack.callback(populator.stop)

    log.info("starting in %s; %s", directory, FIRST_START)
    from kvd.daemon.server import Server  # loads numba, while the pages are reserved

    compiling = False
    Server(settings, segments, lock, wake, stack).run(wake_fd, stopping)
