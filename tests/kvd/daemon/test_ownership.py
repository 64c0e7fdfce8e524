"""kvd changes only what it made: in the pool's directory, in disk folders, and where segments' links lead."""

import os
import shutil
import stat
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvd.cli import main
from kvd.daemon import directory
from kvd.host.ownership import NotOurs
from kvd.tiers.disk import folder as disk_folder
from shm import segments

POOL_NAMES = ["headers", "cells", "groups", "groups.copy", "groups.new", "segment-0", "segment-1-node1"]
POOL_NAMES += ["kvd.lock", "kvd.sock", "clients"]
DISK_NAMES = ["kvd-lock", "kvd-index", "kvd-groups", "kvd-data-0000", "kvd-data-2026"]


def state(root):
    """All that a user could notice about the files below `root`."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [root, *root.rglob("*")]
    }


def make_file(path, outside):
    path.write_text("the accounts of 2026")


def make_folder(path, outside):
    path.mkdir(0o700)
    (path / "acme.txt").write_text("a customer")


def make_link(path, outside):
    path.symlink_to(outside)


def make_hard_link(path, outside):
    path.hardlink_to(outside)


def make_pipe(path, outside):
    os.mkfifo(path)


NO_PLAIN_FILES = [make_folder, make_link, make_hard_link, make_pipe]


@pytest.fixture
def root(folder, monkeypatch):
    """Holds an empty folder `given`, and beside it a file that links may lead to. No daemon gets as far as serving."""
    (folder / "given").mkdir()
    (folder / "outside").write_text("kvdtable is a word in this letter")
    monkeypatch.setattr("kvd.daemon.startup.open_segments", lambda *_: pytest.fail("kvd took the folder"))
    monkeypatch.setattr("kvd.cli.run._start_logging", lambda quiet: None)
    monkeypatch.setattr("kvd.daemon.startup.os.umask", lambda mask: 0)
    return folder


def assert_refused(root, path, *arguments):
    before = state(root)
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 1 and f"needs the name {path}," in result.stderr
    assert state(root) == before


def released_pool(path):
    with tarfile.open(Path(__file__).with_name("pool-v1.tar.gz")) as sample:
        sample.extractall(path, filter="data")
    (path / "kvd.lock").touch()
    (path / "clients").mkdir()
    (path / "clients" / f"{1:016x}-{2:016x}").touch()


@pytest.mark.parametrize("make", [make_file, *NO_PLAIN_FILES])
@pytest.mark.parametrize("name", POOL_NAMES)
def test_serve_and_purge_refuse_a_folder_that_never_held_a_pool(root, name, make):
    make(root / "given" / name, root / "outside")
    for command in ("serve", "purge"):
        assert_refused(root, root / "given" / name, command, "--dir", root / "given")


@pytest.mark.parametrize("make", [make_file, *NO_PLAIN_FILES])
@pytest.mark.parametrize("name", DISK_NAMES)
def test_serve_refuses_such_a_disk_folder_before_it_makes_a_pool(root, name, make):
    make(root / "given" / name, root / "outside")
    flags = ["--dir", root / "pool", "--disk", root / "given", "--disk-size", "4M"]
    assert_refused(root, root / "given" / name, "serve", *flags)


def test_even_an_empty_file_or_folder_is_somebodys(root):
    (root / "given/clients").mkdir(0o700)
    assert_refused(root, root / "given/clients", "serve", "--dir", root / "given")
    (root / "given/clients").rmdir()
    (root / "given/groups").touch()
    assert_refused(root, root / "given/groups", "purge", "--dir", root / "given")


@pytest.mark.parametrize("make", NO_PLAIN_FILES)
@pytest.mark.parametrize("name", ["headers", "groups.new", "segment-0", "clients"])
def test_links_and_folders_are_not_followed_in_a_real_pool_either(root, name, make):
    directory.claim(root / "given").close()
    (root / "given/clients").rmdir()
    make(root / "given" / name, root / "outside")
    for command in ("serve", "purge"):
        assert_refused(root, root / "given" / name, command, "--dir", root / "given")


@pytest.mark.parametrize("lost", [[], ["kvd.lock"], ["headers"], ["groups", "groups.copy", "kvd.lock"]])
def test_a_released_pool_is_recognised_and_purged_without_its_neighbours(root, lost):
    pool = root / "given"
    released_pool(pool)
    for name in lost:
        (pool / name).unlink()
    for name in ("notes.txt", "segment-7", "headers.new"):
        (pool / name).write_text("mine")
    directory.claim(pool).close()
    assert stat.S_IMODE((pool / "clients").stat().st_mode) == 0o2770
    assert directory.purge(pool) >= 1 << 20
    assert sorted(os.listdir(pool)) == ["headers.new", "notes.txt", "segment-7"]


def test_what_a_released_daemon_left_when_it_died_while_starting_is_recognised(root):
    (root / "given/kvd.lock").touch()
    (root / "given/segment-0").write_bytes(bytes(1 << 20))
    assert directory.purge(root / "given") == 1 << 20 and not os.listdir(root / "given")


def test_a_marked_pool_is_ours_however_damaged_and_no_longer_once_purged(root):
    pool = root / "given"
    directory.claim(pool).close()
    for name in ("headers", "groups", "segment-0"):
        (pool / name).write_text("damage")
    directory.purge(pool)
    assert not os.listdir(pool)
    make_file(pool / "groups", None)
    assert_refused(root, pool / "groups", "purge", "--dir", pool)


def test_purge_removes_only_the_pools_own_files_from_a_hugetlbfs(root, monkeypatch):
    monkeypatch.setattr(segments, "mount_of", lambda _: ("hugetlbfs", []))
    monkeypatch.setattr(segments, "free_bytes", lambda _: 1 << 30)
    huge, pool = root / "huge", root / "given"
    huge.mkdir()
    make_file(huge / "a database", None)
    directory.claim(pool).close()
    segments.open_segments(pool, 1 << 20, [], huge)
    assert len(os.listdir(huge)) == 2
    directory.purge(pool)
    assert os.listdir(huge) == ["a database"]
    directory.claim(pool).close()
    (pool / "segment-0").symlink_to(huge / "a database")
    assert_refused(root, pool / "segment-0", "purge", "--dir", pool)
    assert_refused(root, pool / "segment-0", "serve", "--dir", pool, "--hugetlbfs", huge)


@pytest.mark.parametrize("lost", [None, "kvd-index", "kvd-data-0000"])
def test_a_released_disk_folder_is_recognised_but_not_a_file_added_to_it(tmp_path, lost):
    shutil.copytree(Path(__file__).parents[1] / "tiers/samples/disk-v1", tmp_path, dirs_exist_ok=True)
    if lost:
        (tmp_path / lost).unlink()
    disk_folder.take(tmp_path).close()
    make_file(tmp_path / "kvd-data-2026", None)
    with pytest.raises(NotOurs, match="kvd-data-2026"):
        disk_folder.take(tmp_path)
