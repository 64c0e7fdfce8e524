"""Runs `kvd.sizing` beside the daemon. As a process of its own, it takes no time from the control thread."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from kvd.protocol import Estimate

log = logging.getLogger(__name__)

START_INTERVAL_S = 20.0  # A daemon that lives less long, or sees no traffic, never pays for the process.


class EstimatorProcess:
    def __init__(self, directory: Path) -> None:
        self.latest: Estimate | None = None
        self._command = [sys.executable, "-P", "-m", "kvd.sizing", str(directory), str(os.getpid())]
        self._process: subprocess.Popen[bytes] | None = None

    def keep_running(self) -> None:
        if self._process and self._process.poll() is None:
            return
        if self._process:
            log.warning("the estimator ended with status %d, and starts anew", self._process.returncode)
        path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).absolute().parents[2])]))
        environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        try:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment
            )
        except OSError as error:
            log.warning("cannot start the estimator: %s", error)
            return
        threading.Thread(target=self._listen, args=[self._process], name="kvd-estimates", daemon=True).start()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout as lines:
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError):  # A kill may cut the last line.
                    self.latest = msgspec.json.decode(line, type=Estimate)
        self.latest = None
