"""The client while its daemon is absent, stalled, killed or replaced."""

import shutil
import signal

import numpy as np
import pytest

from kvd.client import Client
from kvd.client.copying import job
from kvd.client.link import connection
from tests.support.daemon.cache_engine import DEVICES, HYBRID, WAIT_S, CacheEngine, Prompt, in_place, restore
from tests.support.daemon.wire import wait_until

ELSEWHERE = [(block, 6 + block) for block in range(6)]


def assert_misses_at_once(client, prompt):
    assert not client.attached
    match = client.lookup(prompt.chain).result(0)
    assert (match.positions, match.fork, match.tiers) == ([], 0, {"kv": bytes(6)})
    assert client.load(match, {"kv": [(0, 0)]}).future.result(WAIT_S) == {("kv", 0)}
    assert client.store(prompt.items(kv=in_place(6))).result(WAIT_S) == 0
    client.supersede("kv", [prompt.root])


def kill_after_next(client, daemon, direction):
    """The daemon dies once the first job of the next transfer is under way."""
    copier = client._loader._copier

    def start_and_kill(*arguments):
        delattr(copier, direction)
        running = getattr(copier, direction)(*arguments)
        daemon.kill()
        return running

    setattr(copier, direction, start_and_kill)


@pytest.mark.parametrize("device", DEVICES)
def test_a_daemon_killed_during_a_load_or_a_store_costs_only_misses(start_daemon, connect, monkeypatch, device):
    monkeypatch.setattr(job, "MAX_JOB_BYTES", 2 * 15360)
    engine, kept, lost = CacheEngine(device, HYBRID[:1]), Prompt(6), Prompt(6, salt=1)
    daemon = start_daemon()
    client = connect(daemon, engine.groups)
    pool = client._attachment.session.pool
    assert client.store(kept.items(kv=in_place(6))).result(WAIT_S) == 6
    old_match = client.lookup(kept.chain).result(WAIT_S)

    kill_after_next(client, daemon, "load")
    assert restore(client, kept, kv=ELSEWHERE) == set()  # The bytes outlive the daemon, and they are validated.
    assert np.array_equal(engine.objects("kv")[6:], engine.objects("kv")[:6])
    wait_until(lambda: not client.attached)
    assert_misses_at_once(client, kept)
    daemon.start()
    assert client.wait_attached(WAIT_S)
    assert client._attachment.session.pool is pool, "the same segments were pinned again"
    assert client.load(old_match, {"kv": ELSEWHERE}).future.result(WAIT_S) == set()

    kill_after_next(client, daemon, "store")
    assert client.store(lost.items(kv=in_place(6))).result(WAIT_S) == 0
    daemon.start()
    assert client.wait_attached(WAIT_S)
    assert daemon.status().reserved_objects == 0
    assert client.lookup(lost.chain).result(WAIT_S).fork == 0
    assert client.store(lost.items(kv=in_place(6))).result(WAIT_S) == 6
    assert restore(client, kept, kv=[(block, 11 - block) for block in range(6)]) == set()
    assert np.array_equal(engine.objects("kv")[:5:-1], engine.objects("kv")[:6])


@pytest.mark.parametrize("device", DEVICES)
def test_a_client_follows_its_directory_when_that_is_made_anew(start_daemon, stack, device):
    engine, prompt = CacheEngine(device, HYBRID[:1]), Prompt(6)
    daemon = start_daemon(wait=False)
    daemon.kill()
    client = stack.enter_context(Client(daemon.directory, "n", engine.groups))
    assert not client.wait_attached(0.01)
    assert_misses_at_once(client, prompt)
    for _ in range(2):
        daemon.start()
        assert client.wait_pinned(WAIT_S)
        assert client.store(prompt.items(kv=in_place(6))).result(WAIT_S) == 6
        assert restore(client, prompt, kv=ELSEWHERE) == set()
        daemon.process.send_signal(signal.SIGSTOP)  # Its socket stays connected.
        shutil.rmtree(daemon.directory)
        wait_until(lambda: not client.attached)
        daemon.kill()


def test_a_stalled_daemon_costs_one_bounded_wait(shared_daemon, connect, monkeypatch, caplog):
    client, prompt = connect(shared_daemon, CacheEngine("cpu", HYBRID[:1]).groups), Prompt(6)
    assert client.store(prompt.items(kv=in_place(3))).result(WAIT_S) == 3
    shared_daemon.process.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(connection, "SILENCE_S", 0.3)
            lookup, store = client.lookup(prompt.chain), client.store(prompt.items(kv=in_place(6)))
            assert (lookup.result(WAIT_S).positions, store.result(WAIT_S)) == ([], 0)
        assert_misses_at_once(client, prompt)
    finally:
        shared_daemon.process.send_signal(signal.SIGCONT)
    assert client.wait_attached(WAIT_S)
    assert "the daemon does not answer" in caplog.text
    status = shared_daemon.status()
    assert status.leases == status.reserved_objects == 0
    assert client.store(prompt.items(kv=in_place(6))).result(WAIT_S) == 3
