import gc
import os
import shutil
import sys

import pytest

from tests.support.skips import NO_GPU

pytest_plugins = ["tests.support.skips"]

HAS_GPU = shutil.which("nvidia-smi") is not None and os.path.exists("/dev/nvidiactl")

if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it is set before any test imports one.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    # Each full collection walks all of torch and transformers. On a GPU they stay, as they free its memory.
    gc.set_threshold(50_000)
# Where FLA is installed, transformers would give it the references' CPU tensors.
sys.modules["fla"] = None
# Tiny models gain nothing from threads, and the tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip(NO_GPU)
