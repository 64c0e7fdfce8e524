"""Tries grammars in child processes before the engine sees them.

A small schema can make llguidance overflow its stack or compile for minutes. Neither can be caught within a process.
Each trial has a child to itself, so a slow one keeps nobody else waiting.
"""

import hashlib
import json
import select
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from inferd.text.effort import TRIALS_CPU_S, Effort, current_effort
from inferd.text.grammars.grammar import PREAMBLE, SPECIAL_NAMES

CPU_LIMIT_S = 1.0
TOO_COMPLEX = f"too complex: it is nested too deeply, or takes over {CPU_LIMIT_S:.0f} s to compile"
OVER_BUDGET = f"too complex: a request's schemas may take {TRIALS_CPU_S:.0f} s to compile in all"
_REMEMBERED_VERDICTS = 8192
_IDLE_CHILDREN = 2
_POLL_MS = 20
_LEAST_COST_S = 1e-3  # Asking takes time too.

_verdicts: dict[bytes, str] = {}
_idle: deque["subprocess.Popen[bytes]"] = deque()


def grammar_problem(lark: str, walks: Sequence[str] = ()) -> str:
    """Why the grammar cannot be used, or nothing. It is also followed through each of the `walks`, which is where
    the cost of a pattern shows. An empty one stands for random text. Raises `Abandoned`."""
    key = hashlib.sha256(f"{walks}{lark}".encode()).digest()
    if (verdict := _verdicts.get(key)) is not None:
        return verdict
    effort = current_effort()
    effort.check()
    if (limit_s := min(CPU_LIMIT_S, effort.trials_cpu_s)) < _LEAST_COST_S:
        return OVER_BUDGET
    verdict, cost_s = _ask(json.dumps([PREAMBLE + lark, walks, limit_s]).encode() + b"\n", effort) or (None, limit_s)
    effort.trials_cpu_s -= max(cost_s, _LEAST_COST_S)
    if verdict is None and limit_s < CPU_LIMIT_S:
        return OVER_BUDGET
    if len(_verdicts) >= _REMEMBERED_VERDICTS:
        _verdicts.clear()
    verdict = _verdicts[key] = TOO_COMPLEX if verdict is None else verdict
    return verdict


def _ask(question: bytes, effort: Effort) -> tuple[str, float] | None:
    """The verdict and its cost in CPU seconds, or None if the grammar killed the child."""
    child, answer = _take_child(), b""
    assert child.stdin and child.stdout
    try:
        with suppress(BrokenPipeError):
            child.stdin.write(question)
            child.stdin.flush()
        waiting = select.poll()
        waiting.register(child.stdout, select.POLLIN)
        while not waiting.poll(_POLL_MS):
            effort.check()
        if answer := child.stdout.readline():
            return tuple(json.loads(answer))
        if child.wait() >= 0:
            raise RuntimeError(f"the process that tries grammars exited with status {child.returncode}")
        return None
    finally:
        if answer and len(_idle) < _IDLE_CHILDREN:
            _idle.append(child)
        else:
            child.kill()
            child.communicate()


def _take_child() -> "subprocess.Popen[bytes]":
    """A child ends when its stdin closes."""
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            child.communicate()
        return child
    command = [sys.executable, "-P", str(Path(__file__).with_name("trial_process.py")), *SPECIAL_NAMES]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
