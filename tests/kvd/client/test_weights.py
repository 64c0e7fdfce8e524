import hashlib
import json
import os
import time

import pytest

from kvd.client import KvdError, weight_files, weights, weights_digest


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "SETTLED_NS", 0)
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(bytes(1 << 20))
    (folder / "README.md").write_text("no weights")
    time.sleep(0.02)  # The kernel's clock for files ticks every few milliseconds.
    return folder


@pytest.fixture
def reads(monkeypatch):
    names, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: (names.append(file.name), real(file, kind))[1])
    return names


def test_a_file_is_read_once_and_again_after_a_write_that_keeps_its_size_and_time(model, reads):
    (path,) = weight_files(model)
    first, status = weights_digest([path]), path.stat()
    assert weights_digest([path]) == first and len(reads) == 1
    with path.open("r+b") as file:
        file.seek(5000)  # between two samples
        file.write(b"\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weights_digest([path]) != first


def test_a_file_that_was_just_written_is_not_remembered(model, reads, monkeypatch):
    monkeypatch.setattr(weights, "SETTLED_NS", 10**12)
    assert weights_digest(weight_files(model)) == weights_digest(weight_files(model)) and len(reads) == 2


def test_the_digest_is_the_same_at_another_path_and_without_a_place_to_remember_it(model, monkeypatch):
    first = weights_digest(weight_files(model))
    moved = model.rename(model.with_name("moved"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(moved / "README.md"))
    assert weights_digest(weight_files(moved)) == first


def test_an_index_brings_in_files_in_other_folders(model):
    (model / "shards").mkdir()
    (model / "shards/a").write_bytes(b"weights")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "shards/a"}}))
    assert model / "shards/a" in weight_files(model)


def test_weights_that_are_missing_or_changed_under_the_engine_are_an_error(model):
    with pytest.raises(KvdError, match="changed while the engine was starting"):
        weights_digest(weight_files(model), unchanged_since_ns=time.time_ns() - 10**12)
    (model / "model.safetensors").unlink()
    with pytest.raises(KvdError, match="found no weights"):
        weight_files(model)
