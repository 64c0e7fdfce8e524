"""Lock files, through which the kernel says whether a process lives.

These are POSIX record locks: unlike `flock` they do not pass to a forked child, and unlike a process id they mean the
same in every container. They belong to the process, so it must not open and close its own lock file a second time.
"""

import fcntl
import os
import struct
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")


class FileLock:
    """Holds the file at `path`, creating it. Raises BlockingIOError if another process holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o660)
        try:
            if os.fstat(self._fd).st_uid == os.geteuid():
                os.fchmod(self._fd, 0o660)  # whatever the umask, the group must be able to probe it
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._fd)
            raise

    def write(self, data: bytes) -> None:
        os.pwrite(self._fd, data, 0)

    @property
    def in_place(self) -> bool:
        """False once the file was removed or replaced; others then no longer see this lock."""
        try:
            return os.path.samestat(os.fstat(self._fd), os.stat(self.path))
        except OSError:
            return False

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class LockProbe:
    """Watches another process's lock without ever taking it. It keeps working if the file is removed."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)

    @property
    def held(self) -> bool:
        answer = fcntl.fcntl(self._fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        return _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK

    def close(self) -> None:
        os.close(self._fd)
