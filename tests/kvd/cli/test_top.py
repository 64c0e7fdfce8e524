"""`kvd top` in a terminal."""

import os
import pty
import select
import subprocess
import sys
import tempfile
import termios
import unicodedata

import msgspec
import pytest

from kvd import protocol
from kvd.cli.top import render
from tests.support.daemon.wire import ROOT, DaemonProcess


@pytest.fixture(scope="module")
def daemon():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent, DaemonProcess(f"{parent}/kvd") as daemon:
        yield daemon


def test_a_busy_daemon_with_long_names_fits_80_by_24_with_its_numbers(daemon):
    disks = [protocol.TierStatus("disk", f"/mnt/{'long/' * 20}{drive}", 1 << 40, 999 << 30, 10**7) for drive in "abc"]
    status = daemon.status()
    counters = dict.fromkeys(status.counters, 10**11)
    status = msgspec.structs.replace(status, tiers=status.tiers + disks, counters=counters)
    namespaces = [
        protocol.NamespaceInfo("n" * 200, "模型" * 40, 1, size << 30, None, False, 8, 3) for size in range(30)
    ]
    lines = render(status, dict.fromkeys(counters, 1e6), namespaces, 80, 24).split("\n")
    assert len(lines) == 24
    assert max(len(line) + sum(unicodedata.east_asian_width(letter) == "W" for letter in line) for line in lines) == 80
    assert sum("999.0 GiB" in line for line in lines) == 3 and sum("more lines" in line for line in lines) == 2
    assert any(line.split()[-3:] == ["29.0", "GiB", "37.5%"] for line in lines)


def test_q_quits_and_leaves_the_terminal_as_it_was(daemon):
    terminal, its_end = pty.openpty()
    termios.tcsetwinsize(its_end, (24, 80))
    modes, shown = termios.tcgetattr(its_end), b""
    command = [sys.executable, "-m", "kvd", "top", "--dir", daemon.directory, "--interval", "3600"]
    environment = {name: value for name, value in os.environ.items() if name not in ("LINES", "COLUMNS")}
    top = subprocess.Popen(command, cwd=ROOT, stdin=its_end, stdout=its_end, env=environment)
    try:
        for awaited, key in ((b"COUNTER", b"xq"), (b"\x1b[?1049l", b"")):
            while awaited not in shown:
                assert select.select([terminal], [], [], 60)[0], shown
                shown += os.read(terminal, 4096)
            os.write(terminal, key)
        assert top.wait(60) == 0 and shown.count(b"\n") == 23 and termios.tcgetattr(its_end) == modes
    finally:
        top.kill()
        os.close(terminal)
        os.close(its_end)
