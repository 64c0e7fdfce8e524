"""systemd's notification protocol, sd_notify(3). Outside a `Type=notify` unit it does nothing."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(message: str) -> None:
    """Sends assignments such as `READY=1`, one a line. Never blocks and never raises."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
    except OSError as error:
        log.warning("could not notify systemd: %s", error)


def watchdog_interval_s() -> float | None:
    """How often to send `WATCHDOG=1` (half the unit's `WatchdogSec`), or None if this process is not watched."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    own_pid = str(os.getpid())
    if not microseconds.isdecimal() or os.environ.get("WATCHDOG_PID", own_pid) != own_pid:
        return None
    return int(microseconds) / 2e6 or None
