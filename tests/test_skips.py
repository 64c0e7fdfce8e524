"""CI's checks cannot go quiet."""

import subprocess
import sys

import pytest

from tests.support.shared import ROOT
from tests.support.skips import NO_GPU


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        (f"def test(): pytest.skip({NO_GPU!r})", True),
        ("def test(): pytest.importorskip('absent_library')", False),
        ("@pytest.mark.skipif(True, reason='needs a program')\ndef test(): pass", False),
        ("pytest.importorskip('absent_library')", False),
    ],
)
def test_only_a_missing_gpu_excuses_a_skip(tmp_path, monkeypatch, source, passes):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", "--forbid-skips", str(tmp_path)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode == 0, "the test was skipped" not in run.stdout) == (passes, passes), run.stdout
