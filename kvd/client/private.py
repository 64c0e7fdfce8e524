"""A daemon for one engine alone, which lasts as long as the process that started it."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from kvd.errors import KvdError

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "kvd-private-"
_MARK = "kvd.private"  # Only a folder that holds this file is ever taken for abandoned.
_MIN_BYTES = 1 << 20
_FREEING_S = 5.0


class PrivateDaemon:
    """Starts a daemon with a pool of `size_bytes` (None fits the machine), and returns without waiting for it.

    The daemon is restarted if it crashes. It and its `directory` go away on `close`, or when this process dies.
    """

    def __init__(self, size_bytes: int | None = None) -> None:
        if size_bytes is not None and size_bytes < _MIN_BYTES:
            raise KvdError(f"a pool needs at least {_MIN_BYTES} bytes, not {size_bytes}")
        try:
            self.size_bytes = _find_room(size_bytes)
            # Locked before it gets its name, or another process might take it for abandoned.
            unnamed = Path(tempfile.mkdtemp(prefix="kvd-new-", dir=SHARED_MEMORY))
            self._lock = _lock(unnamed)
            (unnamed / _MARK).touch(0o600)
            self.directory = unnamed.rename(SHARED_MEMORY / (_PREFIX + unnamed.name.removeprefix("kvd-new-")))
        except OSError as error:
            raise KvdError(str(error)) from None
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("KVD_", "WATCHDOG_"))}
        environment.pop("NOTIFY_SOCKET", None)
        source = Path(__file__).absolute()
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(source.parents[2])]))
        serve = [sys.executable, "-P", "-m", "kvd", "serve", f"--dir={self.directory}", f"--ram={self.size_bytes}"]
        serve += ["--quiet", "--no-estimate"]
        keeper = [sys.executable, "-IS", str(source.with_name("keeper.py")), str(os.getpid()), str(self.directory)]
        # In a session of its own, the keeper outlives a signal to this process's group.
        self._keeper = subprocess.Popen(keeper + serve, stdin=subprocess.PIPE, env=environment, start_new_session=True)

    def close(self) -> None:
        if self._keeper.returncode is None:
            self._keeper.communicate(b"stop")
            shutil.rmtree(self.directory, ignore_errors=True)
            os.close(self._lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def _lock(directory: Path) -> int:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_abandoned() -> bool:
    """Remove what is left when a keeper is killed along with its owner, or has not cleaned up yet."""
    removed = False
    for directory in SHARED_MEMORY.glob(_PREFIX + "*"):
        try:
            if directory.lstat().st_uid == os.geteuid() and (directory / _MARK).exists():
                os.close(_lock(directory))
                shutil.rmtree(directory, ignore_errors=True)
                removed = True
        except OSError:
            continue
    return removed


def _find_room(size_bytes: int | None) -> int:
    from shm.errors import PoolError
    from shm.segments import check_room, fitting_size

    # A removed pool's memory comes back only when its daemon has exited.
    deadline_s = time.monotonic() + (_FREEING_S if _remove_abandoned() else 0)
    while True:
        try:
            wanted_bytes = size_bytes or fitting_size(SHARED_MEMORY)
            check_room(SHARED_MEMORY, wanted_bytes)
            return wanted_bytes
        except PoolError as error:
            if time.monotonic() >= deadline_s:
                raise KvdError(str(error)) from None
            time.sleep(0.05)
