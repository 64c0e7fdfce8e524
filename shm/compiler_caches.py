"""Gives the compilers somewhere to write when the user has no writable home, as in most containers."""

import contextlib
import os
import stat
import sys
import tempfile
from pathlib import Path

_VARIABLES = ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "FLASHINFER_WORKSPACE_BASE")


def redirect_if_homeless() -> None:
    """Sets those variables that the user has not. Call it before any cached function is defined."""
    unset = [name for name in _VARIABLES if not os.environ.get(name)]
    if not unset or _can_write(os.path.expanduser("~/.cache")):
        return
    parents = (os.environ.get("XDG_CACHE_HOME"), os.environ.get("TMPDIR"), "/tmp", "/dev/shm")
    if (parent := next(filter(_can_write, filter(None, parents)), None)) is None:
        return
    folder = _private_folder(Path(parent))
    os.environ.update({name: str(folder / name.partition("_")[0].lower()) for name in unset})
    if not _can_write(os.environ.get("TMPDIR") or "/tmp"):
        os.environ["TMPDIR"] = str(folder)
    if config := sys.modules.get("numba.core.config"):  # An engine may have imported numba first.
        config.reload_config()


def _can_write(folder: str) -> bool:
    """Whether the folder can be written to, or else be made. An unknown user's `~` stays a relative path."""
    path = Path(folder)
    return path.is_absolute() and os.access(next(filter(os.path.exists, (path, *path.parents))), os.W_OK | os.X_OK)


def _private_folder(parent: Path) -> Path:
    """The same folder at each start, unless another user could have put something there: these caches hold code."""
    folder = parent / f"kvd-compiled-{os.geteuid()}"
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700, parents=True)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022:
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=parent))
