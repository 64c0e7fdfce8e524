import pytest

from kvd.client import PrivateDaemon


@pytest.fixture(scope="module")
def kvd():
    """A daemon's directory. Tests keep apart by using different prompts."""
    with PrivateDaemon(512 << 20) as daemon:
        yield daemon.directory
