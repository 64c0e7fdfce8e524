"""A user with no writable home, whose packages cannot be written to either."""

import os
import subprocess
import sys

import pytest

from shm import compiler_caches
from tests.support.shared import ROOT

MODULE = "import numba\n@numba.njit('int64()', cache=True)\ndef answer():\n    return 42\n"


@pytest.mark.parametrize("imports", ["kvd", "numba, inferd"])
def test_compiled_functions_load_and_are_kept(tmp_path, imports):
    (tmp_path / "loops.py").write_text(MODULE)
    (tmp_path / "__pycache__").touch()  # Not even root can write below a file.
    environment = {"HOME": "/dev/null", "TMPDIR": str(tmp_path), "PYTHONPATH": f"{ROOT}:{tmp_path}"}
    command = [sys.executable, "-c", f"import {imports}, loops; print(loops.answer())"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout == "42\n", done.stderr
    assert list(tmp_path.glob(f"kvd-compiled-{os.geteuid()}/numba/*/loops.answer*"))


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/dev/null", "TMPDIR": str(tmp_path), "NUMBA_CACHE_DIR": "/chosen"})
    monkeypatch.delitem(sys.modules, "numba.core.config", raising=False)
    return os.environ


def test_a_writable_home_and_the_users_choices_are_left_alone(tmp_path, environment):
    environment["HOME"] = str(tmp_path)
    compiler_caches.redirect_if_homeless()
    assert "TRITON_CACHE_DIR" not in environment and not os.listdir(tmp_path)
    environment["HOME"] = "/dev/null"
    compiler_caches.redirect_if_homeless()
    assert environment["NUMBA_CACHE_DIR"] == "/chosen"
    assert environment["TRITON_CACHE_DIR"] == f"{tmp_path}/kvd-compiled-{os.geteuid()}/triton"


def test_code_is_never_loaded_from_a_folder_that_others_can_write_to(tmp_path, environment):
    open_to_all = tmp_path / f"kvd-compiled-{os.geteuid()}"
    open_to_all.mkdir()
    open_to_all.chmod(0o777)
    compiler_caches.redirect_if_homeless()
    assert environment["TRITON_CACHE_DIR"].startswith(f"{open_to_all}-")
