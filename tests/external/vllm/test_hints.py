import shlex
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon.wire import DaemonProcess, wait_until
from tests.support.engines.real_vllm import is_running, kill_all, kvd_flags, write_tiny


@pytest.mark.timeout(900)
def test_a_retained_prompt_outlasts_a_flood_and_a_released_one_does_not(tmp_path, launchers):
    words = shlex.join([str(Path(__file__).with_name("hinted.py")), str(write_tiny("gemma4", tmp_path / "model"))])
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm, DaemonProcess(f"{shm}/kvd", ram="8M") as kvd:
        pid = launchers[0](
            f"python {words} {kvd_flags(kvd.directory, blocks_per_chunk=2)}", log := tmp_path / "log"
        ).pid
        try:
            wait_until(lambda: not is_running(pid) or "hits:" in log.read_text(), 600)
        finally:
            kill_all(pid)
        assert "hits: [0, 256, 0]" in log.read_text(), log.read_text()[-4000:]
