"""Ties an engine process to the one that started it, through its standard input."""

import contextlib
import logging
import os
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

BEAT = b"\0"
"""What the engine writes to say that it makes progress."""
_last_words = threading.Lock()
_BLAME_S = 1.0
_LEVEL_VARIABLE = "_INFERD_LOG_LEVEL"


def set_log_level(level: str) -> None:
    """For this process and the engine processes that it starts."""
    os.environ[_LEVEL_VARIABLE] = level
    for name in ("inferd", "kvd"):
        logging.getLogger(name).setLevel(level.upper())


def set_up_process(quiet: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", datefmt="%H:%M:%S")
    set_log_level("warning" if quiet else os.environ.get(_LEVEL_VARIABLE, "info"))
    sys.setswitchinterval(
        5e-4
    )  # kvd's client has a thread, and neither it nor the engine should wait long for the GIL.


@contextlib.contextmanager
def link_address(folder: str) -> Iterator[str]:
    """The ZeroMQ address of the engine's link. A socket's path has 107 bytes at most, and `folder` may be longer."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"ipc:///proc/self/fd/{descriptor}/engine"
    finally:
        os.close(descriptor)


def end_with_parent(clean_up: Callable[[], None]) -> None:
    def watch() -> None:
        with contextlib.suppress(OSError):
            os.read(0, 1)
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def fail(message: str, unexpected: bool = False) -> NoReturn:
    """Ends the process at once: after a GPU fault or a rank's death, an orderly exit could hang."""
    if unexpected:
        time.sleep(_BLAME_S)  # If a rank has died, this error only follows from that, and its watcher says so first.
        traceback.print_exc()
    with _last_words:
        to_server = stat.S_ISSOCK(os.fstat(0).st_mode)
        with contextlib.suppress(OSError):
            os.write(0 if to_server else 2, (message if to_server else f"inferd: {message}\n").encode(errors="replace"))
        os._exit(1)
