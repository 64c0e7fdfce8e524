"""Which files in a drive's folder are kvd's. This module is quick to import, so that a refusal comes at once."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kvd.errors import KvdError
from kvd.host import ownership
from shm.locks import FileLock

_LOCK = "kvd-lock"
_INDEX = "kvd-index"
_NAMES = (_INDEX, "kvd-groups", "kvd-groups.new")
_SIGNATURE = re.compile(rb"kvd disk|kvo1")  # the index's label, or an object's head


def data_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("kvd-data-[0-9][0-9][0-9][0-9]"))


def check(folder: Path) -> None:
    """Raises KvdError if using the folder would change something that kvd did not make."""
    if not folder.is_dir():
        return
    data = data_files(folder)
    for number, path in enumerate(data):
        if int(path.name[-4:]) != number:  # kvd leaves no gaps, whereas a person might write kvd-data-2026
            raise ownership.NotOurs(path)
    ownership.check_files(folder / _LOCK, [*(folder / name for name in _NAMES), *data], _SIGNATURE)


def check_newcomers(folder: Path, descriptors: Iterable[int]) -> None:
    """For a running daemon that is about to empty its files: one that it does not have open must prove itself."""
    opened = list(map(os.fstat, descriptors))
    for path in filter(os.path.lexists, [folder / _INDEX, *data_files(folder)]):
        if not any(os.path.samestat(path.lstat(), each) for each in opened):
            ownership.check_alone(path, _SIGNATURE)


def take(folder: Path) -> FileLock:
    """Makes the folder if need be, and locks it. This process must not hold its lock already."""
    check(folder)
    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    try:
        return ownership.lock_and_mark(folder / _LOCK)
    except BlockingIOError:
        raise KvdError(f"another kvd is using the disk folder {folder}; give each its own") from None
