"""A file's digest is remembered, and never outlives the content that it was made from."""

import hashlib
import os
import random
from contextlib import closing
from threading import Event

import pytest

from inferd.weights import digests
from inferd.weights.safetensors_file import SafetensorsFile

CONTENT = random.Random(0).randbytes(1 << 20)
UNSAMPLED = 10_000


@pytest.fixture(autouse=True)
def hashed(tmp_path, monkeypatch):
    """The paths that were read whole."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "SMALLEST_REMEMBERED_BYTES", len(CONTENT))
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    paths, original = [], digests._hash
    monkeypatch.setattr(digests, "_hash", lambda file, cancelled: paths.append(file.path) or original(file, cancelled))
    return paths


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weights").write_bytes(CONTENT)
    return tmp_path / "weights"


def check(path, status=None):
    with closing(SafetensorsFile(path)) as file:
        if status:
            file.status, file.current_status = status, lambda: status
        assert digests.sha256(file, Event()) == hashlib.sha256(path.read_bytes()).hexdigest()


def edit(path, offset, after_ns=0):
    """Changes one byte and hides that as well as a program can. File times advance in ticks."""
    status = path.stat()
    while path.stat().st_ctime_ns <= max(status.st_ctime_ns, after_ns):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes([CONTENT[offset] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_file_is_hashed_once_until_it_changes(path, hashed):
    check(path)
    check(path)
    assert len(hashed) == 1
    edit(path, UNSAMPLED)
    check(path)
    check(path)
    assert len(hashed) == 2


def test_a_change_is_noticed_by_the_samples_where_the_file_system_hides_it(path):
    status = path.stat()
    check(path)
    edit(path, len(CONTENT) - 1)
    check(path, status)


def test_times_in_whole_seconds_are_not_trusted(path):
    status = os.stat_result(path.stat(), {"st_mtime_ns": 10**9, "st_ctime_ns": 10**9})
    check(path, status)
    edit(path, UNSAMPLED)
    check(path, status)


def test_a_file_that_was_just_written_is_not_remembered(path, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 3600 * 10**9)
    status = path.stat()
    check(path)
    edit(path, UNSAMPLED)
    check(path, status)


def test_a_cancelled_hash_or_one_of_a_changing_file_is_not_remembered(path, tmp_path):
    (cancelled := Event()).set()
    with closing(SafetensorsFile(path)) as file:
        assert digests.sha256(file, cancelled) == ""
        edit(path, UNSAMPLED)
        digests.sha256(file, Event())
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda note: note.write_bytes(b"\xff" * 300),
        lambda note: note.write_text(note.read_text()[:-1]),
        lambda note: note.chmod(0o666),
    ],
    ids=["junk", "cut short", "others may write it"],
)
def test_a_bad_note_is_replaced(spoil, path, hashed, tmp_path):
    check(path)
    spoil(*(tmp_path / "cache").glob("*/*/*"))
    check(path)
    check(path)
    assert len(hashed) == 2


def test_without_a_place_for_notes_the_file_is_hashed_each_time(path, hashed, tmp_path):
    (tmp_path / "cache").touch()
    check(path)
    check(path)
    assert len(hashed) == 2


@pytest.mark.parametrize("xet", [False, True])
def test_the_hubs_name_for_a_file_is_trusted_until_the_file_changes(xet, path, hashed, tmp_path):
    blob = tmp_path / "blobs" / hashlib.sha256(CONTENT).hexdigest()
    blob.parent.mkdir()
    if xet:
        blob.symlink_to(path.rename(blob.with_name("0" * 64)))
    else:
        path.rename(blob)
    path.symlink_to(blob.relative_to(tmp_path))
    check(path)
    assert not hashed
    edit(path, UNSAMPLED, after_ns=path.lstat().st_ctime_ns)
    check(path)
