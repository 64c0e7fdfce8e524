import contextlib
import tempfile

import pytest

from kvd.client import Client
from tests.support.daemon.cache_engine import WAIT_S
from tests.support.daemon.wire import DaemonProcess


@contextlib.contextmanager
def _daemon(*flags, **options):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as parent,
        DaemonProcess(f"{parent}/kvd", *flags, **options) as kvd,
    ):
        yield kvd


@pytest.fixture(scope="session")
def shared_daemon():
    with _daemon(ram="32M") as daemon:
        yield daemon


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_daemon(stack):
    return lambda *flags, **options: stack.enter_context(_daemon(*flags, **options))


@pytest.fixture
def connect(stack, request):
    """Makes attached clients in a namespace that is this test's own."""

    def connect(daemon, groups, **options):
        client = stack.enter_context(Client(daemon.directory, request.node.name, groups, **options))
        assert client.wait_pinned(WAIT_S)
        return client

    return connect
