"""The process that a daemon starts to make its estimate: `python -m kvd.sizing DIRECTORY DAEMON_PID`.

It prints the estimate as a line of JSON whenever that changes, and ends with its daemon.
"""

import contextlib
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import msgspec

from kvd import protocol
from kvd.admin import Admin
from kvd.errors import KvdError
from kvd.sizing.events import Reader

_POLL_S = 0.5


def _tier_bytes(admin: Admin) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for tier in admin.ask(protocol.GetStatus(), protocol.Status).tiers:
        if tier.tier != "remote":  # Other machines fill that one too.
            sizes[tier.tier] += tier.capacity_bytes
    return sizes


def main(directory: Path, daemon_pid: int) -> None:
    os.nice(19)
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    from kvd.sizing.estimator import Estimator

    reader, estimator = Reader(0), None
    while os.getppid() == daemon_pid:
        with contextlib.suppress(KvdError), Admin(directory) as admin:  # A stalled daemon may come back.
            estimator = estimator or Estimator(_tier_bytes(admin))
            while os.getppid() == daemon_pid:  # Whoever answers may be the next daemon already.
                if not (events := reader.read(admin)):
                    time.sleep(_POLL_S)
                    continue
                for event in events:
                    estimator.take(event)
                estimator.estimate.lost_events = reader.lost
                print(msgspec.json.encode(estimator.estimate).decode(), flush=True)
        time.sleep(_POLL_S)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
