import tempfile

import pytest

from kvd.client import PrivateDaemon
from tests.support.daemon.wire import DaemonProcess


@pytest.fixture(scope="module")
def kvd():
    """A daemon's directory. Tests keep apart by using different prompts."""
    with PrivateDaemon(512 << 20) as daemon:
        yield daemon.directory


@pytest.fixture
def daemon():
    """One that a test may kill and start again."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, DaemonProcess(f"{folder}/kvd", ram="32M") as process:
        yield process
