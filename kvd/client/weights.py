"""Identifying a model's weights by their content, without reading them again at every start."""

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from kvd.errors import KvdError

_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors", "*.py", "*quant*.json", "*.index.json")
_THREADS = 8
_SAMPLES, _SAMPLE_BYTES = 64, 4096
SETTLED_NS = 2 * 10**9
"""The coarsest file systems keep times to 2 s, so a second write within that might leave no trace."""


def weight_files(model: str | os.PathLike[str]) -> list[Path]:
    """The files that decide a model's numbers, its config aside: weights, quantisation settings and its own code."""
    folder = Path(model)
    if folder.is_file():
        return [folder]
    paths = {path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()}
    for index in folder.glob("*.index.json"):
        try:
            named = {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise KvdError(f"{index} is no index of weights: {error!r}") from None
        paths.update(path for path in named if path.is_file())
    if all(path.suffix in (".json", ".py") for path in paths):
        raise KvdError(f"found no weights in {folder}, and kvd's keys must cover their content")
    return sorted(paths)


def weights_digest(paths: Iterable[Path], unchanged_since_ns: int | None = None) -> str:
    """A SHA-256 digest of the files' contents, whatever their names and order.

    An engine that has read the files already gives the time at which it began to, and gets an error if they have
    changed since: the digest would not be that of its weights.
    """
    with ThreadPoolExecutor(_THREADS, "kvd-digest") as threads:
        digests = threads.map(lambda path: _file_digest(path, unchanged_since_ns), paths)
        return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()


def _file_digest(path: Path, unchanged_since_ns: int | None) -> str:
    try:
        with path.open("rb") as file, _note_for(path) as note:
            status = os.fstat(file.fileno())
            settled = time.time_ns() - status.st_ctime_ns > SETTLED_NS
            stamp = _stamp(file)
            noted_stamp, _, digest = (note.read() if note else b"").decode(errors="replace").partition(" ")
            if noted_stamp == stamp and len(digest) == 64:
                note = None
            else:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            # A time in the future comes from another machine's clock, and says nothing.
            late = unchanged_since_ns is not None and unchanged_since_ns < status.st_ctime_ns <= time.time_ns()
            if late or _stamp(file) != stamp:
                raise KvdError(f"{path} changed while the engine was starting; start it again")
            if note and settled:
                with contextlib.suppress(OSError):
                    note.truncate(0)
                    note.write(f"{stamp} {digest}".encode())
            return digest
    except OSError as error:
        raise KvdError(f"cannot read {path} to identify the weights: {error.strerror}") from None


def _stamp(file: BinaryIO) -> str:
    """Changes with any write, since no program can set a ctime. The samples are for images that keep no times."""
    status = os.fstat(file.fileno())
    stamp = hashlib.sha256(repr((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    for number in range(_SAMPLES):
        stamp.update(os.pread(file.fileno(), _SAMPLE_BYTES, status.st_size * number // _SAMPLES))
    return stamp.hexdigest()


@contextlib.contextmanager
def _note_for(path: Path) -> Iterator[BinaryIO | None]:
    """Where this file's digest is remembered, if anywhere. It is locked, so that only one rank reads the file."""
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvd" / "digests"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
            note: BinaryIO | None = stack.enter_context(opened := (folder / name).open("a+b", buffering=0))
            fcntl.flock(opened, fcntl.LOCK_EX)
            opened.seek(0)
        except (OSError, RuntimeError):  # There is no home, or it cannot be written.
            note = None
        yield note
