import tempfile
from pathlib import Path

import pytest

from tests.support.engines.real_vllm import Launcher


@pytest.fixture(scope="session")
def launchers():
    """Two, so that a restarted vLLM shares no hash seed or address with the one before."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Launcher(Path(folder, "a")) as one,
        Launcher(Path(folder, "b")) as other,
    ):
        yield one, other
