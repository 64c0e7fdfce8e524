"""One real daemon, seen through its socket and its metrics."""

import multiprocessing
import os
import socket
import stat
import tempfile
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvd import protocol
from kvd.protocol import Envelope
from tests.support.daemon.wire import DaemonProcess, SocketSpeaker, chain, wait_until


@pytest.fixture(scope="module")
def daemon():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory(prefix="kvd-test-", dir="/dev/shm") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        systemd.bind(f"{folder}/notify")
        systemd.settimeout(60)
        environment = os.environ | {"NOTIFY_SOCKET": f"{folder}/notify", "WATCHDOG_USEC": "200000"}
        with DaemonProcess(Path(folder) / "kvd", "--metrics-port", str(port), env=environment, umask=0) as process:
            process.port, process.systemd = port, systemd
            yield process


@pytest.fixture
def speaker(daemon):
    speaker = SocketSpeaker(daemon.directory, namespace='odd "name"\n\x1b\r{}\\')
    yield speaker
    speaker.close()


def test_systemd_hears_ready_and_then_the_watchdog(daemon):
    assert daemon.systemd.recv(1000).startswith(b"READY=1\n")
    assert [daemon.systemd.recv(1000) for _ in range(3)] == [b"WATCHDOG=1"] * 3


def test_nothing_is_open_to_others_whatever_the_umask(daemon, speaker):
    paths = [daemon.directory, *daemon.directory.rglob("*")]
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert not any(mode & 0o007 for mode in modes.values())
    assert [modes[name] for name in ("kvd.sock", "segment-0", "headers", "cells")] == [0o660, 0o660, 0o640, 0o640]


def test_bad_frames_get_errors_and_the_daemon_goes_on(speaker):
    ping = protocol.encode(Envelope(speaker.epoch, speaker.client, 99), protocol.Ping())
    cases = [
        ([b""], "malformed"),
        ([b"GET / HTTP/1.1\r\n" * 4], "malformed"),
        ([ping[:-1]], "malformed"),
        ([b"", ping], "malformed"),
        ([ping, b"more"], "malformed"),
        ([ping[:4] + b"\7" + ping[5:]], "version"),
        ([ping + bytes(protocol.MAX_REQUEST_BYTES)], "limit"),
    ]
    for frames, code in cases:
        speaker.socket.send_multipart(frames)
        assert speaker.receive()[1].code == code
    speaker.socket.send(bytes(5 * protocol.MAX_REQUEST_BYTES))
    speaker.connect()
    assert speaker.ask(protocol.Ping()) == protocol.Ok()


def test_a_peer_that_never_reads_holds_nobody_up(daemon, speaker):
    deaf = SocketSpeaker(daemon.directory)
    deaf.socket.rcvhwm = 1
    deaf.connect()
    for _ in range(900):
        deaf.send(protocol.Lookup(bytes(16 * 1024)))
    assert speaker.put(chain("beside the deaf", 2)) == 2
    deaf.close()


def test_a_client_without_its_lock_is_refused(daemon):
    speaker = SocketSpeaker(daemon.directory, attach=False)
    reply = speaker.ask(protocol.Hello("space", speaker.groups, speaker.team))
    assert reply.code == "failed" and "lock" in reply.message
    speaker.close()


def _stop_mid_transfer(directory, name):
    speaker = SocketSpeaker(directory)
    speaker.lookup(chain("leased", 2), release=False)
    keys = chain(name, 2)
    speaker.write(keys, speaker.reserve(keys)[1][:1])
    if name == 0 and (child := os.fork()):  # a forked child must not keep its dead parent alive
        (directory.parent / "child").write_text(str(child))
    os.read(os.pipe()[0], 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_twenty_clients_killed_mid_transfer_leave_nothing_and_an_idle_one_stays(daemon):
    idle, fork = SocketSpeaker(daemon.directory), multiprocessing.get_context("fork")
    idle.put(chain("leased", 2))
    clients = [fork.Process(target=_stop_mid_transfer, args=(daemon.directory, name)) for name in range(20)]
    child = daemon.directory.parent / "child"
    try:
        for client in clients:
            client.start()
        wait_until(lambda: (now := idle.status()).leased_objects == now.reserved_objects == 40)
        wait_until(lambda: child.exists() and child.read_text())
        for client in clients:
            client.kill()
        wait_until(lambda: (now := idle.status()).leased_objects == now.reserved_objects == 0 and now.clients == 1)
    finally:
        for client in clients:
            client.kill()
        if child.exists():
            os.kill(int(child.read_text()), 9)
    status = idle.status()
    assert status.tiers[0].used_bytes == status.payload_bytes and idle.get(chain("leased", 2)) == [0, 1]
    assert len(list((daemon.directory / "clients").iterdir())) == 1
    idle.close()


def test_metrics_cover_hits_misses_bytes_leases_failures_and_latencies(daemon, speaker):
    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        families = text_string_to_metric_families(opener.open(f"http://127.0.0.1:{daemon.port}").read().decode())
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    keys, before = chain("metrics", 5), scrape()
    speaker.put(keys, range(3))
    segment, offset, _ = speaker.reserve(keys, [3])[1][0][2][0]
    speaker.memory[segment][offset] ^= 1
    speaker.ask(protocol.Commit(speaker.last_request, 0, bytes(16)))
    assert speaker.ask(protocol.Verify()).bad == 1
    speaker.lookup(keys, release=False)
    after = scrape()
    expected = {
        ("kvd_hit_blocks_total", "ram"): 3,
        ("kvd_miss_blocks_total", "evicted"): 1,
        ("kvd_miss_blocks_total", "new"): 1,
        ("kvd_stored_bytes_total",): 4 * 16384,
        ("kvd_payload_bytes",): 3 * 16384,
        ("kvd_leased_objects",): 3,
        ("kvd_checksum_failures_total",): 1,
        ("kvd_request_seconds_count", "Verify"): 1,
        ("kvd_namespace_hit_blocks_total", "a model", r'odd "name"\n\x1b\r{}\\'): 3,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
