"""A terminal that is redrawn whole, and that listens for `q`."""

import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
from contextlib import ExitStack
from typing import Self

import click

from kvd.cli.output import clip

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"  # the alternate screen, without a cursor
_HOME, _CLEAR_LINE = "\x1b[H", "\x1b[2K"


class Screen:
    """With `redraw` off, or into a pipe, screens follow each other and nothing is cut off."""

    def __init__(self, *, redraw: bool) -> None:
        self._redraw = redraw and sys.stdout.isatty()
        # A job in the background would be stopped for touching the keyboard.
        self._listens = sys.stdout.isatty() and sys.stdin.isatty() and _in_foreground()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        if self._listens:
            self._undo.callback(termios.tcsetattr, sys.stdin, termios.TCSAFLUSH, termios.tcgetattr(sys.stdin))
            tty.setcbreak(sys.stdin, termios.TCSANOW)
            self._undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(1)))
        if self._redraw:
            click.echo(_ENTER, nl=False)
            self._undo.callback(click.echo, _LEAVE, nl=False)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    @property
    def size(self) -> tuple[int, int]:
        """Columns and lines."""
        columns, lines = shutil.get_terminal_size() if sys.stdout.isatty() else (1 << 16, 1 << 16)
        return columns, lines

    def draw(self, text: str) -> None:
        columns, height = self.size
        lines = [clip(line, columns) for line in text.split("\n")[:height]]
        if self._redraw:
            lines += [""] * (height - len(lines))
            click.echo(_HOME + "\n".join(_CLEAR_LINE + line for line in lines), nl=False)
        else:
            click.echo("\n".join(lines) + "\n")

    def wait(self, seconds: float) -> bool:
        """False as soon as the user quits."""
        deadline_s = time.monotonic() + seconds
        while select.select([sys.stdin] * self._listens, [], [], max(deadline_s - time.monotonic(), 0))[0]:
            keys = os.read(sys.stdin.fileno(), 64)
            if not keys or b"q" in keys.lower():
                return False
        return True


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # It is not this session's terminal, so no job control applies.
        return True
