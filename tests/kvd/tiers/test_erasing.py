"""What a tier has erased cannot be read, neither through the tier nor from its files."""

import contextlib
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from kvd.core.residue import Residue
from kvd.core.space import gaps
from kvd.scope import Scope
from kvd.tenants import NO_TENANT, tenant_id, tenant_label
from kvd.tiers.disk import files
from kvd.tiers.remote import values
from shm.headers import new_generations
from tests.kvd.tiers.test_disk import disk
from tests.kvd.tiers.test_remote import LARGE, MIB, connected
from tests.support.daemon.tier_driver import make_group, make_object
from tests.support.daemon.valkey_servers import Cluster, Server

KV = make_group(65536)
ALICE = {"tenant": tenant_id("alice"), "or_unlabelled": True}


def objects_of(chat, label, count=8, group=KV, generation=1):
    return [make_object(group, chat, block, generation, tenant=label) for block in range(count)]


def traces(folders, objects):
    """How many of the objects have their key, or a piece of their bytes, in some file."""
    data = b"".join(path.read_bytes() for folder in folders for path in folder.iterdir())
    return sum(item.header.key in data or item.content[-64:] in data for item in objects)


def aged(age_s):
    return new_generations(int(time.time()) - age_s, 12344)


@pytest.fixture
def server(tmp_path):
    with contextlib.closing(Server(tmp_path)) as server:
        yield server


@pytest.mark.parametrize("modes", ["any", "no zero range", "none"])
def test_a_tenant_leaves_no_byte_on_any_drive_and_others_stay(tmp_path, monkeypatch, modes):
    fallocate = files._fallocate
    refused = {"any": 0, "no zero range": files._ZERO_RANGE, "none": files._ZERO_RANGE | files._PUNCH_HOLE}[modes]
    monkeypatch.setattr(files, "_fallocate", lambda fd, mode, *rest: not mode & refused and fallocate(fd, mode, *rest))
    folders = [tmp_path / "a", tmp_path / "b"]
    alice = objects_of(1, tenant_label("alice")) + objects_of(2, tenant_label("a key", "alice"))
    others = objects_of(3, tenant_label("bob")) + objects_of(4, NO_TENANT)
    with disk(*folders) as driver:
        driver.write([item for pair in zip(alice, others, strict=True) for item in pair])
        driver.tier.drop(alice[0].header.key, 1)  # Its bytes stay in free space, which a restart knows nothing about.
    assert traces(folders, alice) == len(alice)
    with disk(*folders) as driver:
        assert driver.erase(**ALICE)[1:] == (len(alice) - 1, 0, "")
        assert traces(folders, alice) == 0
        assert not any(driver.find(alice)) and all(driver.read(others))
        assert driver.write(alice) == {"stored"} and all(driver.read(alice))


def test_a_kill_while_space_is_reused_hides_no_byte_from_a_later_erasure(tmp_path, monkeypatch):
    alice = objects_of(1, tenant_label("alice"), 1, make_group(MIB))
    live, killed = tmp_path / "live", tmp_path / "killed"
    write, write_index = files.DriveFiles.write, files.DriveFiles.write_index

    def write_and_copy(*arguments):
        write(*arguments)
        shutil.copytree(live, killed, dirs_exist_ok=True)

    with disk(live, size_bytes=16 * MIB) as driver:
        for chat in range(2, 40):
            driver.write(objects_of(chat, NO_TENANT))
        assert driver.sync()
        with monkeypatch.context() as patch:
            patch.setattr(
                files.DriveFiles, "write_index", lambda *arguments: time.sleep(0.1) or write_index(*arguments)
            )
            patch.setattr(files.DriveFiles, "write", write_and_copy)
            assert driver.write(alice) == {"stored"}
    assert traces([killed], alice) == 1
    with disk(killed, size_bytes=16 * MIB) as driver:
        assert driver.erase(**ALICE).problem == ""
    data = b"".join(path.read_bytes() for path in killed.iterdir())
    assert not any(alice[0].content[at : at + 64] in data for at in range(0, MIB, 16384))


def test_writes_under_way_or_queued_are_erased_too(tmp_path):
    alice, others = objects_of(1, tenant_label("alice"), 20), objects_of(3, NO_TENANT, 20)
    with disk(tmp_path, size_bytes=16 * MIB) as driver:
        tickets = [driver.start(driver.tier.write, *item) for item in alice[:10]]
        driver.until(lambda: True)
        tickets += [driver.start(driver.tier.write, *item) for item in alice[10:] + others]
        assert driver.erase(**ALICE).problem == ""
        assert {driver.result(ticket).outcome for ticket in tickets} == {"stored"}
        assert traces([tmp_path], alice) == 0 and not any(driver.find(alice)) and all(driver.read(others))


def test_a_drive_that_hangs_or_fails_is_reported_and_the_next_try_wipes_it(tmp_path, monkeypatch):
    alice, thaw = objects_of(1, tenant_label("alice")), threading.Event()

    def fail(*_):
        raise OSError(5, "Input/output error")

    with disk(tmp_path, disk_timeout_s=1) as driver:
        driver.write(alice)
        with monkeypatch.context() as patch:
            patch.setattr(files.DriveFiles, "zero", lambda *_: thaw.wait())
            assert "does not answer" in driver.erase(**ALICE).problem
            thaw.set()
            driver.until(lambda: driver.tier.drives[0].usable)
            patch.setattr(files.DriveFiles, "zero", fail)
            assert driver.erase(**ALICE).problem
        assert traces([tmp_path], alice) == len(alice)
        driver.until(lambda: not driver.erase(**ALICE).problem)
        assert traces([tmp_path], alice) == 0


def test_objects_of_the_released_format_may_be_anybody_s(tmp_path):
    shutil.copytree(Path(__file__).parent / "samples" / "disk-v1", tmp_path / "disk")
    with disk(tmp_path / "disk", size_bytes=MIB) as driver:
        assert driver.erase(tenant=tenant_id("alice")).objects == 0
        assert driver.erase(**ALICE)[1:] == (2, 2, "")
    assert not any((tmp_path / "disk" / "kvd-data-0000").read_bytes())


def test_a_tenant_leaves_every_node_of_a_cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as cluster, connected(cluster.url) as driver:
        small = make_group(64)
        alice = objects_of(1, tenant_label("alice"), 700, small) + objects_of(2, tenant_label("alice"), 2, LARGE)
        others = objects_of(3, tenant_label("bob"), 20, small) + objects_of(4, NO_TENANT, 1, LARGE)
        driver.write(alice + others)
        for node in cluster.nodes:  # The server evicts a head, so that nothing says whose its frames are.
            with contextlib.suppress(Exception):
                node.client.delete(values.name(alice[-1].header.key))
        assert driver.erase(**ALICE)[1:] == (len(alice) - 1, 0, "")
        assert sum(node.client.dbsize() for node in cluster.nodes) == len(others) + 3
        assert all(driver.read(others))
        cluster.nodes[1].close()
        assert "the remote tier" in driver.erase(**ALICE).problem


def test_a_server_that_may_not_be_scanned_says_so_and_others_keys_stay(server):
    server.client.mset({"kvd1:note": "mine", "other": "mine"})
    with connected(server.url) as driver:
        driver.write(objects_of(1, tenant_label("alice")))
        server.client.execute_command("ACL", "SETUSER", "default", "-scan")
        assert "scan" in driver.erase(**ALICE).problem
        server.client.execute_command("ACL", "SETUSER", "default", "+scan")
        assert driver.erase()[1:] == (8, 0, "") and sorted(server.client.keys()) == [b"kvd1:note", b"other"]


def test_keys_on_the_server_expire_at_the_max_age_whoever_wrote_or_reads_them(server):
    old, young, late = (objects_of(age_s, NO_TENANT, 1, LARGE, aged(age_s)) for age_s in (5000, 1000, 1001))
    with connected(server.url) as driver:
        driver.write(old + young)
    with connected(server.url, max_age_s=3000) as driver:
        driver.until(lambda: all(server.client.ttl(name) <= 2000 for name in server.client.scan_iter()))
        assert driver.write(old + late) == {"stored"}
        assert driver.read(old + young + late) == [False, True, True]
    assert [1800 < server.client.ttl(name) <= 2000 for name in server.client.scan_iter()] == [True] * 8


@pytest.mark.parametrize("seed", range(20))
def test_stepwise_wiping_takes_every_marked_free_page_once_and_no_other_page_in_use(seed):
    rng, base, pages = np.random.default_rng(seed), seed % 2 << 34, 5000
    edges = np.sort(rng.choice(pages, 2 * rng.integers(0, 30), replace=False)).reshape(-1, 2) + base
    holes = gaps(np.stack([edges[:, 0], edges[:, 1] - edges[:, 0]], axis=1), base, base + pages)
    freed, residue = holes[rng.random(len(holes)) < 0.3], Residue(pages, base)
    residue.mark(freed)
    wiped, cursor = [], 0
    while cursor is not None:
        extents, cursor = residue.take_some(holes, cursor, 300)
        assert extents[:, 1].sum() < 300 + 256
        wiped += pages_of(extents)
    assert len(wiped) == len(set(wiped)) and set(pages_of(freed)) <= set(wiped) <= set(pages_of(holes))
    assert not len(residue.take_all(holes))


def pages_of(extents):
    return [page for start, length in extents.tolist() for page in range(start, start + length)]


def test_an_age_is_unknown_for_the_released_format():
    young, released = (make_object(KV, generation=generation).header for generation in (aged(0), 2**63 - 1))
    scope = Scope(stored_before_s=int(time.time()) - 1000)
    assert scope.covers(released) and not scope.covers(young)
