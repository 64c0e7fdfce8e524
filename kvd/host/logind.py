"""Notices when systemd-logind would delete the pool, as it does with an ordinary user's /dev/shm files at logout."""

import os
import pwd
import subprocess
from pathlib import Path

RUNNING = Path("/run/systemd/seats")
LINGERING = Path("/var/lib/systemd/linger")
_FIRST_ORDINARY_USER = 1000  # logind spares root and system users
_ASK = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager RemoveIPC"


def threat_to(directory: Path) -> tuple[str, str] | None:
    """What will happen to a pool that this user keeps there, and the remedy. None if it is safe."""
    if os.geteuid() < _FIRST_ORDINARY_USER or not directory.resolve().is_relative_to("/dev/shm"):
        return None
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # Such a user cannot log in.
        return None
    if not RUNNING.is_dir() or (LINGERING / user).exists() or not _removes_ipc():
        return None
    return (
        f"systemd-logind will delete the pool in {directory} when {user} logs out",
        f"run `loginctl enable-linger {user}`, run kvd as a service, or set RemoveIPC=no in /etc/systemd/logind.conf",
    )


def _removes_ipc() -> bool:
    """Only logind knows, since distributions build it with different defaults. Without an answer, assume systemd's."""
    try:
        return subprocess.run(_ASK.split(), capture_output=True, timeout=2).stdout.split() != [b"b", b"false"]
    except (OSError, subprocess.TimeoutExpired):
        return True
