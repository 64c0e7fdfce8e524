"""The SHA-256 of a file of weights, without reading the file again at every start.

Cache keys rest on this digest, so a wrong one would serve another model's blocks. Both shortcuts therefore need the
file's change time, which every write advances and no program can set.
"""

import contextlib
import hashlib
import os
import re
import secrets
import time
from pathlib import Path
from threading import Event

from inferd.weights.safetensors_file import SafetensorsFile

SMALLEST_REMEMBERED_BYTES = 64 << 20
"""A smaller file is hashed in a moment."""
SETTLED_NS = 2 * 10**9
"""File times advance in ticks, so a write right after another may leave the time as it is."""
_CHUNK_BYTES = 4 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_DIGEST = re.compile("[0-9a-f]{64}")


def sha256(file: SafetensorsFile, cancelled: Event) -> str:
    """Empty if it was cancelled."""
    if digest := _name_in_the_hubs_cache(file):
        return digest
    # Times in whole seconds come from images and object stores, which may give two different files the same ones.
    if file.status.st_size < SMALLEST_REMEMBERED_BYTES or file.status.st_ctime_ns % 10**9 == 0:
        return _hash(file, cancelled)
    note, state = _note_for(file.path), _state(file)
    if digest := _recall(note, state):
        return digest
    is_settled = time.time_ns() - file.status.st_ctime_ns >= SETTLED_NS
    digest = _hash(file, cancelled)
    if digest and is_settled and file.current_status().st_ctime_ns == file.status.st_ctime_ns:
        _remember(note, f"{state} {digest}")
    return digest


def _name_in_the_hubs_cache(file: SafetensorsFile) -> str | None:
    """A snapshot links to a blob that is named for this same digest. With Xet that blob is itself a link."""
    if not file.path.is_symlink():
        return None
    blob = file.path.readlink()
    # The link is made after its blob is complete. A blob that changed later no longer matches its name.
    untouched = file.status.st_ctime_ns <= file.path.lstat().st_ctime_ns
    return blob.name if untouched and blob.parent.name == "blobs" and _DIGEST.fullmatch(blob.name) else None


def _hash(file: SafetensorsFile, cancelled: Event) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
    for offset_bytes in range(0, file.status.st_size, _CHUNK_BYTES):
        if cancelled.is_set():
            return ""
        chunk = buffer[: file.status.st_size - offset_bytes]
        file.read_into(chunk, offset_bytes)
        digest.update(chunk)
    return digest.hexdigest()


def _state(file: SafetensorsFile) -> str:
    """What a file's digest is remembered under. The samples are a second guard, for file systems with untrue times."""
    status = file.status
    state = hashlib.sha256(repr((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    for index in range(_SAMPLES):
        state.update(file.read((status.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1), _SAMPLE_BYTES))
    return state.hexdigest()


def _note_for(path: Path) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "inferd", "digests", hashlib.sha256(os.fsencode(path.resolve())).hexdigest())


def _recall(note: Path, state: str) -> str | None:
    try:
        with note.open(errors="replace") as text:
            status, (noted_state, _, digest) = os.fstat(text.fileno()), text.read(200).partition(" ")
    except OSError:
        return None
    is_ours = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return digest if is_ours and noted_state == state and _DIGEST.fullmatch(digest) else None


def _remember(note: Path, text: str) -> None:
    unfinished = note.with_suffix(f".{secrets.token_hex(4)}")
    with contextlib.suppress(OSError):  # Without a place to write, every start hashes the file.
        note.parent.mkdir(parents=True, exist_ok=True)
        unfinished.touch(0o600, exist_ok=False)
        unfinished.write_text(text)
        unfinished.replace(note)
