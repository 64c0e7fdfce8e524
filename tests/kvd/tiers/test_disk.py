import errno
import fcntl
import os
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest

from kvd.errors import KvdError
from kvd.settings import Disk
from kvd.tiers import workers
from kvd.tiers.disk import files, index
from tests.support.daemon.tier_driver import Driver, keys_of, make_chain, make_group, make_object

MIB = 1 << 20
KV = make_group(60_000)


def disk(*paths, size_bytes=4 * MIB, **settings):
    return Driver(disks=tuple(Disk(path, size_bytes) for path in paths), **settings)


def usage_bytes(folder):
    return sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in [folder, *folder.iterdir()])


def hits(driver, objects):
    return sum(driver.read(objects))


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_objects_of_any_size_come_back_after_a_restart_with_either_setting(tmp_path, compression):
    sizes = [16, 4096, 4112, 4 * MIB, 4 * MIB + 16, 17 * MIB + 48]
    objects = [make_object(make_group(size), generation=2**64 - 1) for size in sizes]
    objects.append(make_object(make_group(MIB), data=np.random.default_rng(0).integers(0, 256, MIB, np.uint8)))
    objects.append(make_object(make_group(8192, "\U0001f600" * 256, namespace="\U0001f601" * 256, parts=256)))
    with disk(tmp_path, size_bytes=64 * MIB, compression=compression) as driver:
        assert not any(driver.find(objects))
        assert driver.write(objects) == {"stored"}
        assert all(driver.find(objects)) and all(driver.read(objects))
        ratio = driver.counter("disk_written_bytes") / driver.counter("disk_stored_bytes")
        assert ratio > 1.35 if compression == "zstd" else 0.99 < ratio < 1
    with disk(tmp_path, size_bytes=64 * MIB, compression={"none": "zstd", "zstd": "none"}[compression]) as driver:
        assert all(driver.read(objects))
        assert driver.scrub() == (len(objects), 0)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_large_read_reports_its_pieces_as_they_arrive(tmp_path, compression):
    with disk(tmp_path, size_bytes=64 * MIB, compression=compression) as driver:
        assert driver.write([item := make_object(make_group(33 * MIB))]) == {"stored"} and all(driver.read([item]))
        assert list(driver.progress_bytes.values()) == [33 * MIB]


def test_an_object_may_lie_in_many_holes_and_in_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", MIB)
    chats = [make_object(KV, chat) for chat in range(62)]
    large = make_object(make_group(MIB + 16))
    with disk(tmp_path) as driver:
        driver.write(chats)
        for item in chats[::2]:
            driver.tier.drop(item.header.key, item.header.generation)
        assert driver.write([large]) == {"stored"}
        assert driver.counter("disk_evicted_objects") == 0
    assert len(list(tmp_path.glob("kvd-data-*"))) == 4
    with disk(tmp_path) as driver:
        assert driver.read([*chats, large]) == [False, True] * 31 + [True]


def test_offsets_past_4_gib_work(tmp_path, monkeypatch):
    monkeypatch.setattr(files.DriveFiles, "grow", lambda *_: None)  # so that the file stays sparse
    disk(tmp_path).tier.close()
    (tmp_path / "kvd-data-0000").touch()
    chain = make_chain(KV, 3)
    with disk(tmp_path, size_bytes=6 << 30) as driver:
        driver.tier.drives[0].space.take((5 << 30) // 4096)
        assert driver.write(chain) == {"stored"}
    assert (tmp_path / "kvd-data-0000").stat().st_size > 5 << 30
    with disk(tmp_path, size_bytes=6 << 30) as driver:
        assert all(driver.read(chain))


def test_drives_share_the_writes_and_can_be_reordered_or_removed(tmp_path):
    first, second, chain = tmp_path / "a", tmp_path / "b", make_chain(KV, 100)
    with disk(first, second) as driver:
        assert driver.write(chain) == {"stored"}
        counts = [status.objects for status in driver.tier.status()]
    assert sum(counts) == 100 and min(counts) >= 38
    with disk(second, first) as driver:
        assert all(driver.read(chain))
    with disk(second) as driver:
        assert hits(driver, chain) == counts[1]


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_the_cap_holds_while_ten_times_it_is_written_across_restarts(tmp_path, compression):
    groups = [make_group(size) for size in (16, 9008, 60_000, 300_000)]
    written_bytes = 0
    for run in range(5):
        with disk(tmp_path, size_bytes=2 * MIB, compression=compression) as driver:
            for chat in range(12):
                assert driver.write([make_object(group, 100 * run + chat) for group in groups]) == {"stored"}
                assert usage_bytes(tmp_path) <= 2 * MIB
            written_bytes += driver.counter("disk_written_bytes")
            assert driver.tier.status()[0].used_bytes > 1.5 * MIB
    assert written_bytes > 20 * MIB


def test_tiny_objects_do_not_outgrow_the_index(tmp_path):
    with disk(tmp_path, size_bytes=MIB) as driver:
        for chat in range(200):
            assert driver.write([make_object(make_group(16), chat)]) == {"stored"}
    assert usage_bytes(tmp_path) <= MIB


def test_a_lowered_cap_is_obeyed_at_once_and_keeps_what_fits(tmp_path):
    chain = make_chain(KV, 60)
    with disk(tmp_path) as driver:
        driver.write(chain)
    with disk(tmp_path, size_bytes=MIB) as driver:
        assert usage_bytes(tmp_path) <= MIB
        assert driver.read(chain) == [True] * 15 + [False] * 45
    with disk(tmp_path) as driver:
        assert driver.find(chain) == [True] * 15 + [False] * 45


def test_an_object_larger_than_the_drive_evicts_nothing(tmp_path):
    chain = make_chain(KV, 5)
    with disk(tmp_path, size_bytes=MIB) as driver:
        driver.write(chain)
        assert driver.write([make_object(make_group(MIB))]) == {"failed"}
        assert all(driver.find(chain)) and driver.counter("disk_failed_writes") == 1


@pytest.mark.parametrize("restart", [False, True])
def test_chains_are_evicted_tail_first(tmp_path, restart):
    old, new = make_chain(KV, 50, chat=1), make_chain(KV, 30, chat=2)
    driver = disk(tmp_path)
    driver.write(old)
    if restart:
        driver.tier.close()
        driver = disk(tmp_path)
    with driver:
        for item in new:
            driver.write([item])
        kept = driver.find(old)
        assert 25 < sum(kept) < 50 and kept == sorted(kept, reverse=True)
        assert all(driver.find(new))


def test_a_chain_longer_than_the_disk_keeps_its_start(tmp_path):
    chain = make_chain(KV, 200)
    with disk(tmp_path) as driver:
        driver.write(chain)
        assert all(driver.read(chain[:48]))  # of 62 that fit; an eighth of a drive may be in the midst of being written


def test_a_busy_chats_old_snapshots_go_before_a_paused_chat(tmp_path):
    kv = make_group(4096, hybrid=True)
    state = make_group(500_000, "state", kind="state", lead=kv, hybrid=True)
    paused = [*make_chain(kv, 4, chat=1), make_object(state, 1, 3)]
    with disk(tmp_path) as driver:
        driver.write(paused)
        for turn in range(30):
            assert driver.write([make_object(kv, 2, turn), make_object(state, 2, turn)]) == {"stored"}
            driver.tier.supersede(keys_of([make_object(state, 2, turn - 1)] if turn else []))
        assert all(driver.read([*paused, make_object(state, 2, 29)]))


def test_uses_and_pins_protect_and_evict_removes_for_good(tmp_path):
    pinned = make_chain(make_group(60_000, namespace="pinned"), 10)
    used, unused = make_chain(KV, 10, chat=1), make_chain(KV, 10, chat=2)
    with disk(tmp_path) as driver:
        driver.tier.pin("pinned", True)
        driver.write([*pinned, *used, *unused])
        for chat in range(3, 23):
            driver.tier.use(keys_of(used), False)
            driver.write(make_chain(KV, 10, chat))
        assert all(driver.find([*pinned, *used])) and not any(driver.find(unused))
        assert driver.erase(namespace="pinned").objects == 10
    with disk(tmp_path) as driver:
        assert not any(driver.find(pinned)) and all(driver.find(used))


def test_a_known_generation_is_skipped_and_another_replaces_it(tmp_path):
    old, new = make_object(KV, generation=1), make_object(KV, generation=2)
    with disk(tmp_path) as driver:
        assert driver.write([old]) == driver.write([old]) == {"stored"}
        assert driver.counter("disk_written_objects") == 1
        driver.write([new])
        driver.tier.drop(old.header.key, 1)
        assert driver.read([new]) == [True]
        driver.tier.drop(new.header.key, 2)
        assert driver.find([new]) == [False]


def test_a_damaged_copy_in_ram_is_not_written(tmp_path):
    item = make_object(KV)
    item.buffers[1][5] ^= 1
    with disk(tmp_path) as driver:
        assert driver.write([item]) == {"corrupt"}
        assert driver.find([item]) == [False] and driver.tier.status()[0].used_bytes == 0


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.mark.parametrize("refusal", [None, "flag", "transfer"])
def test_io_is_direct_unless_the_file_system_refuses(tmp_path, monkeypatch, refusal):
    with (tmp_path / "probe").open("w") as probe:
        if not files.set_direct(probe.fileno(), True):
            pytest.skip("the temporary folder has no direct I/O")
    modes, pwritev = set(), os.pwritev

    def spy(descriptor, *arguments):
        if refusal == "transfer" and is_direct(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")
        modes.add(is_direct(descriptor))
        return pwritev(descriptor, *arguments)

    monkeypatch.setattr(os, "pwritev", spy)
    if refusal == "flag":
        monkeypatch.setattr(files, "set_direct", lambda *_: False)
    chain = make_chain(KV, 8)
    with disk(tmp_path) as driver:
        assert driver.write(chain) == {"stored"} and all(driver.read(chain))
    assert modes == {refusal is None}


def test_writes_wait_for_reads_but_not_for_ever(tmp_path, monkeypatch):
    first, second, third = make_chain(KV, 3)
    gate, preadv = threading.Event(), os.preadv
    with disk(tmp_path) as driver:
        driver.write([first])
        monkeypatch.setattr(os, "preadv", lambda *arguments: gate.wait() and preadv(*arguments))
        read = driver.start(driver.tier.read, KV, first.header.key, first.buffers)
        assert driver.write([second]) == {"stored"}
        monkeypatch.setattr(workers, "GIVE_WAY_S", 60)
        write = driver.start(driver.tier.write, *third)
        with pytest.raises(AssertionError, match="never held"):
            driver.until(lambda: write in driver.events, timeout_s=0.2)
        gate.set()
        assert driver.result(read).header == first.header and driver.result(write).outcome == "stored"


def test_files_are_closed_to_others_and_strangers_files_are_left_alone(tmp_path):
    folder = tmp_path / "new"
    with disk(folder) as driver:
        (folder / "notes.txt").write_text("mine")
        driver.write(make_chain(KV, 2))
    with disk(folder, size_bytes=MIB):
        assert not any(path.stat().st_mode & stat.S_IRWXO for path in [folder, *folder.glob("kvd-*")])
    assert (folder / "notes.txt").read_text() == "mine"


def test_an_unknown_format_is_refused_and_left_untouched(tmp_path):
    with disk(tmp_path) as driver:
        driver.write(make_chain(KV, 40))
    with (tmp_path / "kvd-index").open("r+b") as file:
        file.write(index.label(version=2))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(KvdError, match=r"format 2.* reads format 1.* delete"):
        disk(tmp_path, size_bytes=MIB)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KvdError, match=r"cannot use .*file as a disk folder"):
        disk(tmp_path / "good", tmp_path / "file")


def test_a_folder_in_use_is_refused(tmp_path):
    hold = "import sys, pathlib, shm.locks; shm.locks.FileLock(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    command = [sys.executable, "-c", hold, tmp_path / "kvd-lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(KvdError, match="another kvd is using"):
            disk(tmp_path)
        other.kill()
