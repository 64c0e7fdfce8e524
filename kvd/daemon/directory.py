"""The daemon's directory: who owns it, and what lies in it."""

import os
import shutil
from pathlib import Path

from kvd.errors import KvdError
from kvd.protocol import socket_path
from shm.locks import FileLock
from shm.segments import remove_segments

HEADERS, CELLS, CLIENTS = "headers", "cells", "clients"
GROUP_FILES = ("groups", "groups.copy")
_LOCK = "kvd.lock"
_MAX_SOCKET_PATH_BYTES = 107


def _lock(directory: Path) -> FileLock:
    try:
        return FileLock(directory / _LOCK)
    except BlockingIOError:
        raise KvdError(f"a kvd is running in {directory}; stop it first, or use another --dir") from None


def claim(directory: Path) -> FileLock:
    """Make the directory if need be, and lock it. Only its holder may bind the socket: a second bind would steal it."""
    if len(os.fsencode(socket_path(directory))) > _MAX_SOCKET_PATH_BYTES:
        raise KvdError(f"{socket_path(directory)} is longer than the {_MAX_SOCKET_PATH_BYTES} bytes of a socket's path")
    directory.mkdir(mode=0o770, parents=True, exist_ok=True)
    owner = directory.stat()
    if owner.st_uid not in (0, os.geteuid()) and owner.st_gid not in (os.getegid(), *os.getgroups()):
        raise KvdError(f"{directory} belongs to user {owner.st_uid}, who could read the cache; run kvd as that user")
    lock = _lock(directory)
    clients = directory / CLIENTS
    clients.mkdir(exist_ok=True)
    if clients.stat().st_mode & 0o7777 != 0o2770:
        clients.chmod(0o2770)  # lock files take the group of the service, so that the daemon can open them
    return lock


def purge(directory: Path) -> int:
    """Remove a stopped daemon's files, and return the bytes that this frees."""
    try:
        lock = _lock(directory)
        try:
            freed = 0
            # The table goes first: segments without it are empty, whereas it would describe bytes that are gone.
            for name in (HEADERS, CELLS, *GROUP_FILES, socket_path(directory).name):
                for path in filter(os.path.lexists, (directory / name, directory / f"{name}.new")):
                    freed += path.lstat().st_blocks * 512
                    path.unlink()
            freed += remove_segments(directory)
            shutil.rmtree(directory / CLIENTS, ignore_errors=True)
            lock.path.unlink()
            return freed
        finally:
            lock.close()
    except OSError as error:
        raise KvdError(f"cannot purge {directory}: {error.strerror}") from None
