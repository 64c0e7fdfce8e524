import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def folder():
    path = Path(tempfile.mkdtemp(prefix="kvd-test-", dir="/dev/shm"))
    yield path
    shutil.rmtree(path)
