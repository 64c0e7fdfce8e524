import errno
import itertools
import os
import random
import shutil
import threading

import pytest

from kvd.core.tier import Gauged, Lost, Progressed, Read, Stalled, Written
from kvd.settings import Disk
from kvd.tiers.disk import files, index
from tests.support.daemon.simulated_disk import SimulatedDisk
from tests.support.daemon.tier_driver import Driver, Object, make_chain, make_group, make_object, pool_buffers

KV = make_group(60_000)
PLAIN_BYTES = 16 * 4096  # one of its objects on disk


def disk(*paths, **settings):
    return Driver(disks=tuple(Disk(path, 4 << 20) for path in paths), **settings)


def flip(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 0x10]), offset)


def write_in_turn(driver, objects):
    return {outcome for item in objects for outcome in driver.write([item])}


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("offset", [0, 40, 4096, 4100, 20_000, 40_000])
def test_a_flipped_bit_costs_one_miss_and_the_object_is_stored_again(tmp_path, compression, offset):
    chain = make_chain(KV, 3)
    with disk(tmp_path, compression=compression) as driver:
        write_in_turn(driver, chain)
        flip(tmp_path / "kvd-data-0000", offset)
        assert driver.read(chain) == driver.find(chain) == [False, True, True]
        assert driver.counter("disk_corrupt_objects") == 1
        assert driver.write(chain) == {"stored"} and all(driver.read(chain))


@pytest.mark.parametrize("offset", [40, 4096, 9 << 20, (25 << 20) + 4096 + 40])
def test_a_flipped_bit_in_any_piece_of_a_large_object_is_found(tmp_path, offset):
    item = make_object(make_group((25 << 20) + 48, parts=2))
    with Driver(disks=(Disk(tmp_path, 32 << 20),)) as driver:
        assert driver.write([item]) == {"stored"} and driver.read([item]) == [True]
        flip(tmp_path / "kvd-data-0000", offset)
        assert driver.read([item]) == [False] and driver.counter("disk_corrupt_objects") == 1


def test_a_scrub_drops_damaged_objects_for_good(tmp_path):
    chain = make_chain(KV, 5)
    with disk(tmp_path) as driver:
        driver.write(chain)
        flip(tmp_path / "kvd-data-0000", 3 * PLAIN_BYTES + 9000)
        assert [driver.scrub(), driver.scrub()] == [(5, 1), (4, 0)]
    with disk(tmp_path) as driver:
        assert driver.find(chain) == [True, True, True, False, True]


DAMAGE = {
    "cut data": lambda folder: os.truncate(folder / "kvd-data-0000", 2 * PLAIN_BYTES + 100),
    "cut index": lambda folder: os.truncate(folder / "kvd-index", 3 * index.RECORD_BYTES + 5),
    "no data": lambda folder: (folder / "kvd-data-0000").unlink(),
    "no index": lambda folder: (folder / "kvd-index").unlink(),
    "no folder": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_files_lost_while_running_give_misses_and_then_persist_again(tmp_path, damage):
    folder, chain = tmp_path / "disk", make_chain(KV, 5)
    with disk(folder) as driver:
        driver.write(chain)
        assert driver.sync()
        DAMAGE[damage](folder)
        assert not driver.sync()
        assert driver.counter("disk_losses") == 1 and not any(driver.find(chain))
        driver.until(lambda: driver.tier.status()[0].healthy)
        assert driver.write(chain) == {"stored"} and driver.sync()
    with disk(folder) as driver:
        assert all(driver.read(chain))


@pytest.mark.parametrize("damage", DAMAGE)
def test_files_damaged_while_stopped_cost_only_what_they_held(tmp_path, damage):
    folder, chain = tmp_path / "disk", make_chain(KV, 5)
    with disk(folder) as driver:
        driver.write(chain)
    DAMAGE[damage](folder)
    kept = 2 if damage.startswith("cut") else 0
    with disk(folder) as driver:
        assert driver.find(chain) == driver.read(chain) == [True] * kept + [False] * (5 - kept)
        assert driver.counter("disk_discarded_records") == (5 - kept if damage.endswith("data") else 0)
        assert driver.write(chain) == {"stored"}
    with disk(folder) as driver:
        assert all(driver.read(chain)) and driver.counter("disk_discarded_records") == 0


@pytest.mark.parametrize("name", ["kvd-index", "kvd-data-0000", "kvd-data-2026"])
def test_starting_anew_spares_a_file_that_someone_has_put_in_its_place(tmp_path, caplog, name):
    with disk(tmp_path) as driver:
        driver.write(make_chain(KV, 2))
        assert driver.sync()
        (tmp_path / "letter").write_text("mine")
        (tmp_path / "letter").replace(tmp_path / name)
        if name != "kvd-index":
            (tmp_path / "kvd-index").unlink()
        driver.until(lambda: f"needs the name {tmp_path / name}" in caplog.text)
        assert (tmp_path / name).read_text() == "mine" and not driver.tier.status()[0].healthy
        (tmp_path / name).unlink()
        driver.until(lambda: driver.tier.drives[0].usable)


def test_a_damaged_label_record_or_head_costs_only_its_own_object(tmp_path):
    chain = make_chain(KV, 5)
    with disk(tmp_path) as driver:
        write_in_turn(driver, chain)
    flip(tmp_path / "kvd-index", 8)
    flip(tmp_path / "kvd-index", 2 * index.RECORD_BYTES + 3)
    flip(tmp_path / "kvd-data-0000", 4 * PLAIN_BYTES + 30)  # the first head that reopening asks about the group
    with disk(tmp_path) as driver:
        assert driver.read(chain) == [True, False, True, True, False]
    assert (tmp_path / "kvd-index").read_bytes().startswith(index.label())


def test_a_full_disk_goes_on_within_what_it_has_and_grows_again_later(tmp_path, monkeypatch):
    chats = [make_object(KV, chat) for chat in range(40)]

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with disk(tmp_path) as driver:
        driver.write(chats[:10])
        with monkeypatch.context() as patch:
            patch.setattr(files.DriveFiles, "_allocate", refuse)
            assert write_in_turn(driver, chats[10:20]) == {"stored"}
            assert driver.counter("disk_full_errors") == 1 and not driver.tier.status()[0].healthy
            assert driver.read(chats[19:20]) == [True] and sum(driver.find(chats)) <= 10
        assert driver.sync()
        driver.write(chats[20:])
        assert all(driver.read(chats[20:]))


def test_a_failing_drive_does_not_attract_the_writes(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    chain = make_chain(KV, 20)
    with disk(tmp_path / "a", tmp_path / "b") as driver:
        monkeypatch.setattr(driver.tier.drives[0].files, "write", fail)
        assert driver.write(chain) == {"stored"} and all(driver.read(chain))
        assert [status.healthy for status in driver.tier.status()] == [False, True]
        assert driver.counter("disk_io_errors") > 0


def test_a_stalled_disk_gives_misses_at_once_and_hits_when_it_returns(tmp_path, monkeypatch):
    chain, gate, preadv = make_chain(KV, 12), threading.Event(), os.preadv
    with disk(tmp_path) as driver:
        driver.write(chain)
    with disk(tmp_path, disk_timeout_s=0.3) as driver:
        monkeypatch.setattr(os, "preadv", lambda *arguments: gate.wait() and preadv(*arguments))
        tickets = {driver.start(driver.tier.read, KV, item.header.key, pool_buffers(KV)) for item in chain}
        driver.until(lambda: tickets <= driver.stalled | driver.events.keys())
        assert driver.stalled and not driver.stalled & driver.events.keys(), "stuck reads must keep their buffers"
        assert not any(driver.find(chain)) and not any(driver.read(chain)) and not driver.sync()
        assert driver.write([make_object(KV, chat=1)]) == {"failed"}
        assert driver.counter("disk_stalls") >= 1 and not driver.tier.status()[0].healthy
        gate.set()
        driver.until(lambda: tickets <= driver.events.keys() and driver.tier.drives[0].usable)
        assert all(driver.find(chain))


def test_seeded_faults_and_kills_never_give_a_wrong_byte_or_lose_a_ticket():
    groups = [make_group(size) for size in (16, 5008, 70_000, 200_000)]
    objects = [make_object(*choice) for choice in itertools.product(groups, range(2), range(4), (1, 2))]
    written = {(item.header.key, item.header.generation): item for item in objects}
    totals = dict.fromkeys(["read_objects", "corrupt_objects", "full_errors", "stalls", "losses", "io_errors"], 0)
    for seed in range(40):
        rng = random.Random(seed)
        simulated = SimulatedDisk(rng)
        for _ in range(3):
            tier, waiting, now_s = simulated.open(), {}, 0.0
            for ticket in itertools.count():
                item, action = rng.choice(objects), rng.random()
                if ticket >= 100:
                    simulated.heal()
                    if not waiting:
                        break
                    assert ticket < 2000, f"seed {seed}: tickets {list(waiting)} never ended"
                elif action < 0.4:
                    waiting[ticket] = tier.write(ticket, *item)
                elif action < 0.85:
                    waiting[ticket] = pool_buffers(item.header.group)
                    tier.read(ticket, item.header.group, item.header.key, waiting[ticket])
                elif action < 0.88:
                    waiting[ticket] = tier.sync(ticket) if rng.random() < 0.7 else tier.scrub(ticket, 0)
                elif action < 0.9:
                    tier.drop(item.header.key, item.header.generation)
                elif action < 0.94:
                    simulated.fault()
                for _ in range(rng.randrange(6)):
                    simulated.step()
                now_s += 0.05
                for event in tier.poll(now_s):
                    if isinstance(event, Lost | Gauged):
                        continue
                    buffers = (
                        waiting[event.ticket] if isinstance(event, Progressed | Stalled) else waiting.pop(event.ticket)
                    )
                    assert not isinstance(event, Written) or event.outcome != "corrupt"
                    if isinstance(event, Read) and (header := event.header):
                        assert Object(header, buffers).content == written[header.key, header.generation].content
                if ticket % 10 == 0:
                    simulated.audit()
            simulated.audit()
            totals = {name: count + tier.counters()[f"disk_{name}"] for name, count in totals.items()}
    assert all(totals.values()), totals
