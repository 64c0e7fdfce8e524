"""The small process between an engine and its private daemon: `keeper.py OWNER_PID DIRECTORY COMMAND...`.

It restarts the daemon after a crash, and cleans up when its owner ends, however that happens. It is run by path and
imports only the standard library, so it costs little time and memory.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys

_POLL_S = 0.25
_PR_SET_PDEATHSIG = 1


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )


def main(owner_pid: int, directory: str, command: list[str]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    daemon = _start(command)
    try:
        # The pipe closes when the owner dies, unless a forked child holds it open.
        while not select.select([sys.stdin], [], [], _POLL_S)[0] and os.getppid() == owner_pid:
            # A daemon that exited by itself has said why, and would only say so again.
            if (daemon.poll() or 0) < 0:
                daemon = _start(command)
    finally:
        daemon.kill()
        daemon.wait()
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
