"""The daemon's directory: who owns it, and what lies in it."""

import contextlib
import os
import re
import stat
from pathlib import Path

from kvd.admin import LOCK_NAME
from kvd.errors import KvdError
from kvd.host import ownership
from kvd.protocol import socket_path
from shm.locks import FileLock
from shm.segments import existing_segments, file_of, remove_segments

HEADERS, CELLS, CLIENTS = "headers", "cells", "clients"
GROUP_FILES = ("groups", "groups.copy")
CLIENT_LOCK_NAME = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})")
_TABLE_FILES = (HEADERS, CELLS, *GROUP_FILES, *(f"{name}.new" for name in GROUP_FILES))
_SIGNATURE = re.compile(rb'kvdtable|[0-9a-f]{8} \{"type":"(group|rule)"')  # of the headers, or of a groups file
_CLIENTS_MODE = 0o2770  # lock files take the group of the service, so that the daemon can open them
_MAX_SOCKET_PATH_BYTES = 107


def check(directory: Path) -> None:
    """Raises KvdError if serving or purging here would change something that kvd did not make."""
    if not directory.is_dir():
        return
    files = [*(directory / name for name in _TABLE_FILES), *map(file_of, existing_segments(directory))]
    socket, clients = socket_path(directory), directory / CLIENTS
    if os.path.lexists(socket) and not stat.S_ISSOCK(socket.lstat().st_mode):
        raise ownership.NotOurs(socket)
    if os.path.lexists(clients):
        mode = clients.lstat().st_mode
        if not stat.S_ISDIR(mode):
            raise ownership.NotOurs(clients)
        # A copied or restored pool may have another mode. Without a pool, only the mode tells whose it is.
        expected = stat.S_IMODE(mode) == _CLIENTS_MODE or any(map(os.path.lexists, (directory / LOCK_NAME, *files)))
        if not expected or not all(CLIENT_LOCK_NAME.fullmatch(name) for name in os.listdir(clients)):
            raise ownership.NotOurs(clients)
    ownership.check_files(directory / LOCK_NAME, files, _SIGNATURE)


def _lock(directory: Path) -> FileLock:
    check(directory)
    try:
        return ownership.lock_and_mark(directory / LOCK_NAME)
    except BlockingIOError:
        raise KvdError(f"a kvd is running in {directory}; stop it first, or use another --dir") from None


def claim(directory: Path) -> FileLock:
    """Make the directory if need be, and lock it. Only its holder may bind the socket: a second bind would steal it."""
    if len(os.fsencode(socket_path(directory))) > _MAX_SOCKET_PATH_BYTES:
        raise KvdError(f"{socket_path(directory)} is longer than the {_MAX_SOCKET_PATH_BYTES} bytes of a socket's path")
    if str(directory) != os.fsencode(directory).decode(errors="replace"):
        raise KvdError(f"{directory} is not UTF-8, which the path of kvd's socket must be; choose another --dir")
    directory.mkdir(mode=0o770, parents=True, exist_ok=True)
    owner = directory.stat()
    if owner.st_uid not in (0, os.geteuid()) and owner.st_gid not in (os.getegid(), *os.getgroups()):
        raise KvdError(f"{directory} belongs to user {owner.st_uid}, who could read the cache; run kvd as that user")
    lock = _lock(directory)
    clients = directory / CLIENTS
    clients.mkdir(exist_ok=True)
    if stat.S_IMODE(clients.stat().st_mode) != _CLIENTS_MODE:
        clients.chmod(_CLIENTS_MODE)
    return lock


def purge(directory: Path) -> int:
    """Remove a stopped daemon's files, and return the bytes that this frees."""
    try:
        with contextlib.closing(_lock(directory)) as lock:
            freed = 0
            # The table goes first: segments without it are empty, whereas it would describe bytes that are gone.
            for path in filter(os.path.lexists, [*(directory / name for name in _TABLE_FILES), socket_path(directory)]):
                freed += path.lstat().st_blocks * 512
                path.unlink()
            freed += remove_segments(directory)
            with contextlib.suppress(OSError):  # It may be absent, and a live client may be locking a new file.
                for path in (directory / CLIENTS).iterdir():
                    path.unlink()
                (directory / CLIENTS).rmdir()
            lock.path.unlink()
            return freed
    except OSError as error:
        raise KvdError(f"cannot purge {directory}: {error.strerror}") from None
