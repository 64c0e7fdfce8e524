import resource
import shutil
import statistics
import subprocess
import tarfile
from pathlib import Path

import pytest

from kvd import protocol
from kvd.core.ram.entries import GroupEntry, Rule
from kvd.core.requests.sessions import describe_groups
from kvd.daemon.group_files import load_entries, save_entries
from tests.support.daemon.wire import KV, ROOT, STATE, DaemonProcess, SocketSpeaker, chain, wait_until
from tests.support.kill_storm import storm

KEYS = chain("chat", 3)


def refusal(daemon, *flags):
    command = [*daemon.command[:6], *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


def test_random_kills_under_load_lose_nothing_change_nothing_and_undo_no_eviction(folder, tmp_path):
    outcome = storm(folder, tmp_path, kills=10, workers=2)
    assert outcome.wrong == outcome.lost == 0 and outcome.accepted > outcome.committed > 0
    assert not outcome.came_back and outcome.seen_before_eviction > 0
    assert statistics.median(outcome.lease_ends_s) < 5


def test_a_pool_is_kept_through_signals_refusals_and_growth(folder):
    with DaemonProcess(folder / "kvd", ram="2M") as daemon:
        speaker = SocketSpeaker(daemon.directory)
        speaker.put(KEYS)
        assert "is running" in refusal(daemon) and speaker.get(KEYS) == [0, 1, 2]
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0 and not protocol.socket_path(daemon.directory).exists()

        message = refusal(daemon, "--ram", "1M")
        assert "--ram 2097152" in message and "kvd purge" in message
        headers = daemon.directory / "headers"
        table = headers.read_bytes()
        headers.write_bytes(table[:8] + b"\2" + table[9:])
        message = refusal(daemon)
        assert "version 2" in message and "kvd purge" in message
        headers.write_bytes(table)

        daemon.command[-1] = "4M"
        daemon.start()
        speaker.attach()
        assert speaker.put(chain("more", 253)) == 253 and speaker.get(KEYS) == [0, 1, 2]

        speaker.close()
        shutil.rmtree(daemon.directory)
        assert daemon.process.wait(60) == 1 and "was removed" in daemon.log.read_text()


def test_a_pool_written_by_the_first_release_still_opens(folder):
    with tarfile.open(Path(__file__).with_name("pool-v1.tar.gz")) as sample:
        sample.extractall(folder / "kvd", filter="data")
    with DaemonProcess(folder / "kvd", ram=None) as daemon:
        speaker = SocketSpeaker(daemon.directory, [KV, STATE])
        assert speaker.positions(KEYS) == [2] and speaker.get(KEYS) == [0, 1] and speaker.get(KEYS, 1) == [1]
        [namespace] = speaker.ask(protocol.ListNamespaces()).namespaces
        assert (namespace.pinned, namespace.quota_bytes, namespace.objects) == (True, 1 << 19, 3)
        status = speaker.status()
        assert status.tiers[0].capacity_bytes == 1 << 20
        assert status.reserved_objects == status.counters["damaged_headers"] == 0
        assert speaker.ask(protocol.EvictTenant(2)).unlabelled == 3 and not any(speaker.memory[0])
        speaker.close()


def test_a_memlock_limit_is_explained_and_serving_goes_on(folder):
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv, to give up root's right to lock memory")
    prefix = ["setpriv", "--bounding-set=-ipc_lock,-sys_resource"] * (folder.stat().st_uid == 0)
    with DaemonProcess(folder / "kvd", wait=False) as daemon:
        daemon.kill()
        daemon.command[:0] = prefix
        daemon.popen["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        daemon.start()
        wait_until(lambda: "LimitMEMLOCK" in daemon.log.read_text())
        speaker = SocketSpeaker(daemon.directory)
        assert speaker.put(KEYS) == 3 and speaker.status().locked_bytes == 0
        speaker.close()


def test_damage_to_either_group_file_loses_no_entry(folder):
    entries = [*map(GroupEntry, describe_groups(protocol.Hello("a\nb", [KV, STATE], 1))[1]), Rule("a\nb", True, 5)]
    save_entries(folder, entries)
    whole = (folder / "groups").read_bytes()
    for position in range(len(whole)):
        for name in ("groups", "groups.copy"):
            damaged = whole[:position] + (bytes([whole[position] ^ 0x82]) + whole[position + 1 :]) * (position % 3 > 0)
            (folder / name).write_bytes(damaged)
            assert sorted(map(repr, load_entries(folder))) == sorted(map(repr, entries))
            save_entries(folder, entries)
