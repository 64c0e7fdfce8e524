"""Where clients meet the daemon, within its directory."""

import os
from pathlib import Path


def socket_path(directory: str | os.PathLike[str]) -> Path:
    return Path(directory).absolute() / "kvd.sock"


def endpoint(directory: str | os.PathLike[str]) -> str:
    return f"ipc://{socket_path(directory)}"


def client_lock_path(directory: str | os.PathLike[str], team: int, client: int) -> Path:
    """The file that a client holds with `shm.locks.FileLock` from before its `Hello` until its last copy is done."""
    return Path(directory) / "clients" / f"{team:016x}-{client:016x}"
