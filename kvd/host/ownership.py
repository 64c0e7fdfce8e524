"""Proves that the files which kvd is about to write or remove in a folder are its own.

Before kvd makes anything else in a folder it writes a mark into its lock file there, at a moment when none of its other
names is taken. From then on the plain files of those names are its own, however damaged. In a folder without the mark,
the files must show by their contents that kvd wrote them.
"""

import contextlib
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from kvd.errors import KvdError
from shm.locks import FileLock

_MARK = b"kvd keeps a cache in this folder.\n"
_HEAD_BYTES = 64 << 10


class NotOurs(KvdError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"kvd needs the name {path}, but cannot tell that it made what is there, and so changed nothing; "
            "give kvd a folder of its own, or move that away"
        )


def _check_plain(path: Path) -> None:
    """Writing to a link of either kind would change a file that has another name."""
    with contextlib.suppress(FileNotFoundError):
        found = path.lstat()
        if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
            raise NotOurs(path)


def check_files(lock: Path, files: Sequence[Path], signature: re.Pattern[bytes]) -> None:
    """Raises NotOurs unless `lock` and `files` are kvd's or absent. One that begins with `signature` vouches for all.

    This process must not hold `lock`, since closing the file would end that.
    """
    for path in (lock, *files):
        _check_plain(path)
    mark = _head(lock)
    if mark == _MARK:
        return
    if mark and not _MARK.startswith(mark.rstrip(b"\0")):
        raise NotOurs(lock)
    heads = {path: head for path in files if (head := _head(path)) is not None}
    if not any(map(signature.match, heads.values())):
        for path, head in heads.items():
            # A daemon that died while it started leaves its lock, and files with nothing in them yet.
            if mark is None or any(head):
                raise NotOurs(path)


def check_alone(path: Path, signature: re.Pattern[bytes]) -> None:
    """Raises NotOurs unless the file is empty or begins with `signature`, whatever the folder's mark says."""
    _check_plain(path)
    if (head := _head(path)) and not signature.match(head):
        raise NotOurs(path)


def lock_and_mark(path: Path) -> FileLock:
    """Call `check_files` first. Raises BlockingIOError if another process holds the lock."""
    lock = FileLock(path)
    with contextlib.suppress(OSError):  # A full drive must still open, and its files then speak for themselves.
        lock.write(_MARK)
    return lock


def _head(path: Path) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(_HEAD_BYTES)
    except FileNotFoundError:
        return None
