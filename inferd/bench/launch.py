"""A server of one's own, in a child process."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Self

from inferd.errors import StartupError

_READY = re.compile(r"inferd: serving .* at (https?://\S+), ready in")
_EXIT_TIMEOUT_S = 90.0


class ServerProcess:
    """`inferd serve ARGUMENTS` on a free port of loopback. Leaving the `with` block drains and ends it."""

    url: str
    program: Sequence[str] = ("-m", "inferd")
    """What Python is told to run."""

    def __init__(self, arguments: Sequence[str], *, env: Mapping[str, str] | None = None, echo: bool = False) -> None:
        """Returns at once. `echo` copies the server's output to stderr."""
        command = [sys.executable, *self.program, "serve", "--port", "0", *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env)
        self.url = ""
        self._output = bytearray()
        self._settled = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(echo,), daemon=True)
        self._reader.start()

    @property
    def log(self) -> str:
        return self._output.decode(errors="replace")

    def wait_ready(self, timeout_s: float | None = None) -> Self:
        if not self._settled.wait(timeout_s) or not self.url:
            self.stop()
            raise StartupError(f"the server did not start. Its last words:\n{self.log[-2000:].strip()}")
        return self

    def stop(self, signal_number: int = signal.SIGTERM) -> int:
        """Signals the server, and returns its exit status once it and its children have closed their output."""
        self.process.send_signal(signal_number)
        try:
            self.process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self._reader.join(_EXIT_TIMEOUT_S)
        return self.process.wait()

    def __enter__(self) -> Self:
        try:
            return self.wait_ready()
        except KeyboardInterrupt:
            self.stop()
            raise

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _read(self, echo: bool) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output:
            while data := os.read(output.fileno(), 1 << 16):
                self._output += data
                if echo:
                    os.write(2, data)
                if not self.url and (ready := _READY.search(self.log)):
                    self.url = ready[1]
                    self._settled.set()
        self._settled.set()
