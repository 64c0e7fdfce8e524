"""Forgetting and quotas as an operator meets them: a real daemon, real files, a real server and the command line."""

import contextlib
import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvd.client import Client, GroupRule, Index, tenant_label
from kvd.protocol import DISK, RAM
from kvd.tenants import tenant_id
from tests.kvd.tiers.test_through_the_daemon import Machine
from tests.support.daemon.cache_engine import WAIT_S, Prompt, in_place
from tests.support.daemon.valkey_servers import Server
from tests.support.daemon.wire import wait_until

ALICE, BOB = Prompt(8, "alice"), Prompt(4, "bob")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evicting")
    (folder / "kvd.toml").write_text('[tenant-quota]\ncarol = "1M"\n')
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Server(folder / "server")))
        flags = [
            "--disk",
            folder / "disk",
            "--disk-size",
            "32M",
            "--remote",
            server.url,
            "--config",
            folder / "kvd.toml",
        ]
        machine = Machine(stack, *flags, "--remote-timeout", "20", "--remote-compression", "none")
        machine.server, machine.disk = server, folder / "disk"
        yield machine


def succeed(machine, *arguments):
    result = machine.kvd(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def store(machine, prompt, blocks, tenant):
    wait_until(lambda: all(tier.healthy for tier in machine.daemon.status().tiers))
    items = prompt.items(kv=in_place(blocks), state=in_place(blocks)[-1:])
    assert machine.writer.store(items, tenant=tenant_label(tenant)).result(WAIT_S) == blocks + 1
    machine.flush()


def files(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in folder.iterdir() if path.is_file())


def where_readable(machine, slots=slice(4, 8)):
    """By default of the blocks that only Alice has stored."""
    pieces = [part[at : at + 32].tobytes() for part in machine.source.objects("kv")[slots, -1] for at in (0, -40)]
    places = {"pool": files(machine.daemon.directory), "disk": files(machine.disk)}
    places["remote"] = b"".join(map(machine.server.client.get, machine.server.client.scan_iter()))
    return {name for name, data in places.items() if any(piece in data for piece in pieces)}


def test_a_tenant_leaves_every_tier_for_good_and_its_name_is_nowhere(machine):
    store(machine, ALICE, 8, "alice@example.com")
    store(machine, BOB, 4, "bob")
    assert where_readable(machine) == {"pool", "disk", "remote"}
    assert b"alice@" not in files(machine.daemon.directory, machine.disk)
    listed = {info["id"]: info for info in json.loads(succeed(machine, "ls", "--tenants", "--json"))}
    alice, carol = (listed[f"{tenant_id(name):08x}"] for name in ("alice@example.com", "carol"))
    assert (alice["objects"], alice["disk_objects"], carol["quota_bytes"]) == (9, 9, 1 << 20)
    assert alice["id"] in succeed(machine, "ls", "--tenant", "alice@example.com")

    output = succeed(machine, "evict", "--tenant", "alice@example.com")
    assert "evicted 9 objects" in output and "9 from the disk tier, 9 from the remote tier" in output
    assert "2 attached engines cannot be told" in output
    succeed(machine, "quota", "--tenant", "bob", "2M")
    machine.reboot()
    assert not where_readable(machine)
    assert machine.resume(ALICE, 8) is None and machine.resume(BOB, 4) == {DISK}
    assert "2.0 MiB" in succeed(machine, "ls", "--tenant-id", f"{tenant_id('bob'):08x}")

    assert "--remote erases those too" in succeed(machine, "evict", "model")
    assert where_readable(machine, slice(4)) == {"remote"}
    succeed(machine, "evict", "--all", "--remote")
    assert machine.server.client.dbsize() == 0


def test_a_hit_from_disk_is_served_whole_through_a_quota_of_one_snapshot(machine, caplog):
    prompt = Prompt(24, "quota")
    store(machine, prompt, 24, "")
    machine.empty_ram()
    succeed(machine, "quota", "model", "300K")
    assert machine.resume(prompt, 24) == {DISK} and machine.counter("fetch_misses") == 0
    succeed(machine, "quota", "model", "100K")
    for _ in range(2):
        assert machine.writer.store(Prompt(1).items(state=[(0, 0)])).result(WAIT_S) == 0
    assert caplog.text.count("but its namespace's quota is 100.0 KiB") == 1
    assert "cannot store: an object of the group 'state'" in succeed(machine, "ls")
    succeed(machine, "quota", "model", "none")


def test_an_eviction_waits_for_an_engine_and_for_the_stores_that_it_had_asked_for(machine):
    directory, notices, gate = machine.daemon.directory, queue.SimpleQueue(), threading.Event()
    with (
        Client(directory, "model", machine.source.groups) as worker,
        Index(directory, "model", [GroupRule("kv", "paged")], on_forget=notices.put) as scheduler,
        ThreadPoolExecutor(1) as operator,
    ):
        assert worker.wait_attached(WAIT_S) and scheduler.wait_attached(WAIT_S)
        worker._after_stores(lambda: gate.wait(WAIT_S))  # as a slow store would
        queued = worker.store(ALICE.items(kv=in_place(8)), tenant=tenant_label("alice"))
        evicting = operator.submit(machine.kvd, "evict", "--tenant", "alice")
        notice = notices.get(timeout=WAIT_S)
        assert notice.covers(tenant_label("a key", "alice")) and not notice.covers(tenant_label("bob"))
        notice.done()
        time.sleep(1.2)
        assert not evicting.done() and notices.empty()
        gate.set()
        assert evicting.result().exit_code == 0 and queued.result(WAIT_S) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evict", "--tenant", ""], "the name is empty"),
        (["evict", "--tenant", "a", "--all"], "either"),
        (["evict", "--tenant", "a", "--ram-only"], "neither"),
        (["evict", "--tenant-id", "00000000"], "8 hex digits"),
        (["quota", "--tenant", "a", "model", "1G"], "a NAMESPACE or a --tenant"),
        (["quota", "--tenant", "carol", "none"], "kvd's settings give this quota"),
    ],
)
def test_an_order_that_could_mean_too_much_is_refused(machine, arguments, message):
    result = machine.kvd(*arguments)
    assert result.exit_code and message in result.output


def test_the_max_age_empties_every_tier(machine):
    succeed(machine, "evict", "--all", "--remote")
    store(machine, ALICE, 8, "alice")
    assert machine.resume(ALICE, 8) == {RAM}
    machine.daemon.kill()
    machine.daemon.command += ["--max-age", "2s"]
    machine.daemon.start()
    wait_until(lambda: machine.server.client.dbsize() == 0 and not where_readable(machine))
    wait_until(lambda: machine.counter("expired_objects") >= 18)  # They are counted when the erasure is durable.
    assert machine.counter("expired_objects") == 18
