"""Tries grammars in a child process before the engine sees them.

A small schema can make llguidance overflow its stack or compile for minutes. Neither can be caught within a process.
"""

import hashlib
import json
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

CPU_LIMIT_S = 1.0
TOO_COMPLEX = f"too complex: it is nested too deeply, or takes over {CPU_LIMIT_S:.0f} s to compile"
_STACK_BYTES = 2 << 20  # A quarter of the usual, so that what passes here has room to spare in the engine.
_REMEMBERED_VERDICTS = 8192


class _Judge:
    """The child starts at first use, and ends when its stdin closes."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._verdicts: dict[bytes, str] = {}
        self._lock = threading.Lock()

    def problem(self, lark: str) -> str:
        """Why the grammar cannot be used, or nothing."""
        line = json.dumps(lark).encode() + b"\n"
        key = hashlib.sha256(line).digest()
        if (verdict := self._verdicts.get(key)) is None:
            with self._lock:
                if len(self._verdicts) >= _REMEMBERED_VERDICTS:
                    self._verdicts.clear()
                verdict = self._verdicts[key] = self._ask(line)
        return verdict

    def _ask(self, line: bytes) -> str:
        if self._child is None or self._child.poll() is not None:
            command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            self._child.stdin.write(line)
            self._child.stdin.flush()
        if answer := self._child.stdout.readline():
            return json.loads(answer)
        self._child.communicate()
        if self._child.returncode >= 0:
            raise RuntimeError(f"the process that tries grammars exited with status {self._child.returncode}")
        return TOO_COMPLEX


def _answer() -> None:
    from llguidance import LLMatcher

    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)  # Its signal ends the process.
        failed, messages = LLMatcher.validate_grammar_with_warnings(json.loads(line))
        # The cause stands between its place in, and an excerpt of, a grammar that the user never saw.
        cause = re.sub(r"\Aat \d+\(\d+\): |\n +\d+ \| .*", "", messages[0], flags=re.DOTALL) if failed else ""
        print(json.dumps(" ".join(cause.split())[:300]), flush=True)


grammar_problem = _Judge().problem

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer).start()
