import errno
import os
import tempfile
import threading
from pathlib import Path

import pytest

from kvd.daemon import populate
from shm import segments
from shm.errors import PoolError
from shm.segments import Segment, free_bytes, open_segments, remove_segments
from tests.support.daemon.wire import wait_until

MIB = 1 << 20


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory(prefix="kvd-test-", dir="/dev/shm") as folder:
        yield Path(folder)


def test_an_oversized_pool_is_refused_with_the_numbers_before_anything_is_made(directory):
    with pytest.raises(PoolError, match=rf"needs {1 << 50} bytes .* only \d+ bytes"):
        open_segments(directory, 1 << 50, [])
    assert not list(directory.iterdir()) and 0 < segments.fitting_size(directory) < free_bytes(directory)


def test_ten_restarts_need_room_for_one_pool_only(directory, monkeypatch):
    def taken():
        return sum(path.stat().st_blocks * 512 for path in directory.iterdir())

    monkeypatch.setattr(segments, "free_bytes", lambda _: 8 * MIB - taken())
    for restart in range(10):
        [segment] = open_segments(directory, 8 * MIB, [])
        assert segment.memory[0] == restart if restart else segment.kept_bytes == 0
        while segment.reserved_bytes < min(restart + 1, 8) * MIB:  # the early ones are killed while they reserve
            segment.reserve_more(MIB)
        segment.memory[0] += 1
    assert taken() == 8 * MIB == remove_segments(directory) and not list(directory.iterdir())


def test_another_layout_is_refused_with_the_setting_that_fits(directory):
    for name in ("segment-0-node0", "segment-1-node1"):
        (directory / name).write_bytes(b"x" * MIB)
    with pytest.raises(PoolError, match=r"--numa 0,1, or .*kvd purge"):
        open_segments(directory, 2 * MIB, [])
    with pytest.raises(PoolError, match="not on a hugetlbfs"):
        open_segments(directory, 2 * MIB, [0, 1], hugetlbfs=directory)
    assert all(path.read_bytes() == b"x" * MIB for path in directory.iterdir())


def test_a_file_system_that_fills_up_only_delays_the_rest_of_the_pool(directory, monkeypatch, caplog):
    full, allocate = threading.Event(), os.posix_fallocate

    def fallocate(descriptor, start, size_bytes):
        if start >= 2 * MIB and full.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(descriptor, start, size_bytes)

    monkeypatch.setattr(os, "posix_fallocate", fallocate)
    monkeypatch.setattr(populate, "_PIECE_BYTES", MIB)
    monkeypatch.setattr(populate, "_RETRY_S", 0.01)
    full.set()
    segment = Segment(directory / "segment-0", 4 * MIB, -1)
    populator = populate.Populator([segment], False, lambda: None)
    populator.start()
    wait_until(lambda: "No space left" in caplog.text)
    assert segment.reserved_bytes == 2 * MIB
    full.clear()
    populator.join(60)
    assert segment.reserved_bytes == segment.path.stat().st_blocks * 512 == 4 * MIB
