import contextlib
import logging
import socket
import threading
import time

import pytest

pytest.importorskip("valkey")

from valkey.crc import key_slot

from kvd.errors import KvdError
from kvd.tiers.remote import values
from kvd.tiers.remote.address import parse_address
from tests.support.daemon.tier_driver import Driver, keys_of, make_chain, make_group, make_object
from tests.support.daemon.valkey_servers import Cluster, Server, make_certificate

MIB = 1 << 20
KV = make_group(60_000)
LARGE = make_group(13 * MIB + 16)
PASSWORD = "hunter2-secret"


@pytest.fixture
def server(tmp_path):
    with contextlib.closing(Server(tmp_path)) as server:
        yield server


def connected(url, **settings):
    driver = Driver(remote=url, **{"remote_timeout_s": 20, **settings})
    driver.until(lambda: is_healthy(driver))
    return driver


def is_healthy(driver):
    return driver.tier.status()[0].healthy


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_objects_of_any_size_pass_from_one_daemon_to_another(server, compression):
    objects = [make_object(make_group(size), generation=2**64 - 1) for size in (16, 4 * MIB, 4 * MIB + 16)]
    objects += [make_object(LARGE), *make_chain(make_group(64), 1100)]
    with connected(server.url, remote_compression=compression) as writer, connected(server.url) as reader:
        assert not any(reader.find(objects)) and not any(reader.read(objects[:2]))
        assert writer.write(objects) == {"stored"}
        assert all(reader.find(objects)) and all(reader.read(objects))
        ratio = writer.counter("remote_written_bytes") / writer.counter("remote_stored_bytes")
        assert ratio > 1.35 if compression == "zstd" else 0.98 < ratio < 1
        reader.until(lambda: reader.tier.status()[0].objects == len(objects) + 4)
    assert server.client.info("keyspace")["db0"]["expires"] == len(objects) + 4
    assert server.client.info("stats")["total_reads_processed"] < len(objects) * 2, "commands are pipelined"


def test_a_large_read_reports_its_later_frames_as_they_arrive(server):
    with connected(server.url) as driver:
        assert driver.write([item := make_object(LARGE)]) == {"stored"} and all(driver.read([item]))
        assert list(driver.progress_bytes.values()) == [LARGE.object_bytes - 4 * MIB]


def test_the_link_is_first_measured_on_several_connections_as_a_load_uses_it(server):
    with connected(server.url) as writer:
        writer.write([make_object(LARGE)])
        writer.until(lambda: writer.rates)
    before = server.client.info("stats")["total_connections_received"]
    with connected(server.url) as driver:
        driver.until(lambda: driver.rates)
    assert server.client.info("stats")["total_connections_received"] - before > 2


def test_a_known_generation_is_not_sent_and_another_replaces_it_whole(server):
    old, new = make_object(LARGE, generation=1), make_object(LARGE, generation=2)
    with connected(server.url) as driver:
        assert driver.write([old]) == driver.write([old]) == {"stored"}
        assert driver.counter("remote_written_objects") == 1
        driver.write([new])
        assert server.client.dbsize() == 4
        driver.tier.drop(old.header.key, 1)
        assert driver.read([new]) == [True]
        driver.tier.drop(new.header.key, 2)
        driver.until(lambda: server.client.dbsize() == 0)


def test_a_damaged_copy_in_ram_is_not_sent(server):
    item = make_object(LARGE)
    item.buffers[1][5] ^= 1
    with connected(server.url) as driver:
        assert driver.write([item]) == {"corrupt"} and server.client.dbsize() == 0


def flip_at(offset):
    return lambda client, name: client.setrange(name, offset, bytes([client.getrange(name, offset, offset)[0] ^ 4]))


DAMAGE = {
    "flipped start": flip_at(2),
    "flipped middle": flip_at(500_000),
    "cut": lambda client, name: client.set(name, client.getrange(name, 0, 9999)),
    "emptied": lambda client, name: client.set(name, b""),
    "retyped": lambda client, name: client.delete(name) and client.rpush(name, b"x"),
    "deleted": lambda client, name: client.delete(name),
}


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_a_damaged_value_costs_one_miss_and_the_object_is_stored_again(server, compression):
    item, other = make_object(make_group(5 * MIB)), make_object(KV)
    with connected(server.url, remote_compression=compression) as driver:
        driver.write([item, other])
        for name in (values.name(item.header.key), *values.frame_names(item.header)):
            for kind, damage in DAMAGE.items():
                counter = "remote_missing_objects" if kind == "deleted" else "remote_corrupt_objects"
                before = driver.counter(counter)
                damage(server.client, name)
                assert driver.read([item, other]) == driver.find([item, other]) == [False, True], kind
                assert driver.counter(counter) == before + 1, kind
                assert driver.write([item]) == {"stored"} and driver.read([item]) == [True], kind


def test_a_value_under_another_objects_key_is_refused(server):
    first, second = make_chain(KV, 2)
    with connected(server.url) as driver:
        driver.write([first])
        server.client.rename(values.name(first.header.key), values.name(second.header.key))
        assert driver.read([second]) == [False] and driver.counter("remote_corrupt_objects") == 1


def test_a_full_server_still_serves_and_takes_writes_again(server):
    old, new = make_object(KV), make_object(LARGE)
    with connected(server.url) as driver:
        driver.write([old])
        server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 9 * MIB)
        assert driver.write([new]) == {"failed"} and driver.counter("remote_full_errors") == 1
        assert server.client.dbsize() == 1, "no piece of the failed object stays"
        server.client.config_set("maxmemory", 1)
        assert driver.read([old]) == [True]
        server.client.config_set("maxmemory", 0)
        assert driver.write([new]) == {"stored"} and driver.read([new]) == [True]


def test_a_primary_that_becomes_a_replica_shows_as_failing_and_still_serves_reads(server, caplog):
    old, new = make_chain(KV, 2)
    with connected(server.url) as driver, socket.create_server(("127.0.0.1", 0)) as silent_primary:
        driver.write([old])
        server.client.replicaof(*silent_primary.getsockname())
        driver.until(lambda: not is_healthy(driver))
        assert driver.write([new]) == {"failed"} and driver.read([old]) == [True]
        assert caplog.text.count("refuses writes") == 1 and "replica" in caplog.text
        server.client.replicaof("NO", "ONE")
        driver.until(lambda: is_healthy(driver))
        assert driver.write([new]) == {"stored"}


def test_writes_follow_an_address_that_moves_to_the_new_primary(server, tmp_path, monkeypatch):
    chain, resolve, ports = make_chain(KV, 8), socket.getaddrinfo, {}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port, *rest: resolve(host, ports.get(port, port), *rest))
    with contextlib.closing(Server(tmp_path / "new")) as primary, connected(server.url) as driver:
        driver.write(chain[:4])
        server.client.replicaof("127.0.0.1", primary.port)
        ports[server.port] = primary.port
        driver.until(lambda: driver.write(chain) == {"stored"} and is_healthy(driver))
        assert primary.client.dbsize() == len(chain)


def test_a_server_may_die_be_absent_at_start_and_return(server):
    chain = make_chain(KV, 3)
    with connected(server.url) as early:
        early.write(chain)
        server.close()
        with Driver(remote=server.url) as late:
            for driver in (early, late):
                assert not any(driver.read(chain)) and not any(driver.find(chain))
                assert driver.write(chain) == {"failed"} and not is_healthy(driver)
            assert early.counter("remote_disconnects") == 1
            assert server.start()
            for driver in (early, late):
                driver.until(lambda driver=driver: is_healthy(driver))
            assert early.write(chain) == {"stored"} and all(late.read(chain))


def test_a_frozen_server_costs_one_wait_and_its_late_replies_are_not_believed(server):
    chain, absent = make_chain(KV, 3), make_chain(KV, 3, chat=1)
    with connected(server.url) as writer:
        writer.write(chain)
    with connected(server.url, remote_timeout_s=0.5) as driver:
        with server.frozen():
            assert not any(driver.find(chain)) and not any(driver.read(chain))
            driver.until(lambda: driver.counter("remote_disconnects") and not is_healthy(driver))
            assert driver.tier.find(-1, keys_of(chain)) is not None, "the next lookup does not wait"
        driver.until(lambda: driver.find([*absent, *chain]) == [False] * 3 + [True] * 3)


def test_a_server_that_trickles_is_given_up_on(server):
    """Each byte comes in time, so no socket times out."""
    item, trickling = make_object(KV), threading.Event()

    def relay(source, target):
        with contextlib.suppress(OSError), source, target:
            while data := source.recv(1 if trickling.is_set() else 1 << 16):
                target.sendall(data)
                time.sleep(0.002 if trickling.is_set() else 0)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        with connected(f"valkey://127.0.0.1:{listener.getsockname()[1]}", remote_timeout_s=0.5) as driver:
            driver.until(lambda: driver.write([item]) == {"stored"})
            trickling.set()
            for _ in range(2):  # The relay may be inside one last large read.
                read = driver.start(driver.tier.read, KV, item.header.key, item.buffers)
                driver.until(lambda read=read: read in driver.stalled or read in driver.events)
            assert driver.stalled and driver.counter("remote_timeouts") and driver.find([item]) == [False]
            trickling.clear()
            driver.until(lambda: driver.stalled <= driver.events.keys() and is_healthy(driver))


def test_a_cluster_with_tls_and_a_password_follows_moved_slots_and_survives_a_dead_node(tmp_path):
    chain = make_chain(KV, 60)
    with contextlib.closing(Cluster(tmp_path, password=PASSWORD, tls=make_certificate(tmp_path))) as cluster:
        with connected(cluster.url) as driver:
            assert driver.write([*chain, make_object(LARGE)]) == {"stored"}
            assert all(driver.read([*chain, make_object(LARGE)]))
            assert all(node.client.dbsize() > 10 for node in cluster.nodes)
            slots = [key_slot(values.name(item.header.key)) for item in chain]

            moved = next(index for index, slot in enumerate(slots) if slot < 16384 // 3)
            cluster.nodes[0].client.delete(values.name(chain[moved].header.key))
            owner = cluster.nodes[2].client.execute_command("CLUSTER", "MYID")
            for node in reversed(cluster.nodes):
                node.client.execute_command("CLUSTER", "SETSLOT", slots[moved], "NODE", owner)
            driver.until(lambda: driver.write([chain[moved]]) == {"stored"})

            cluster.nodes[0].close()
            survivors = [slot >= 16384 // 3 or slot == slots[moved] for slot in slots]
            assert driver.read(chain) == driver.find(chain) == survivors
            assert driver.counter("remote_errors") and not is_healthy(driver)
        with Driver(remote=cluster.nodes[1].url, remote_timeout_s=20) as driver:
            driver.until(lambda: driver.read(chain) == survivors)


@pytest.mark.parametrize("name", ["IP:127.0.0.1", "DNS:elsewhere.invalid"])
def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path, caplog, name):
    with contextlib.closing(Server(tmp_path, tls=make_certificate(tmp_path, name))) as server:
        server.client.close()
        bad_url = server.url.partition("?")[0] if name.startswith("IP") else server.url
        with Driver(remote=bad_url, remote_timeout_s=20) as driver:
            driver.until(lambda: "certificate verify failed" in caplog.text)
            assert driver.write([make_object(KV)]) == {"failed"}
        with connected(server.url + "&ssl_check_hostname=false") as driver:
            assert driver.write([make_object(KV)]) == {"stored"}


def test_a_limited_user_logs_in_and_credentials_are_never_shown(server, caplog):
    caplog.set_level(logging.DEBUG)
    commands = ["+ping", "+select", "+exists", "+get", "+getrange", "+set", "+expire", "+unlink"]
    server.client.execute_command("ACL", "SETUSER", "cache-user", "on", f">{PASSWORD}/@", "~kvd1:*", *commands)
    with connected(f"redis://cache-user:{PASSWORD}%2F%40@127.0.0.1:{server.port}/3") as driver:
        assert driver.write([make_object(KV)]) == {"stored"} and driver.read([make_object(KV)]) == [True]
        shown = repr(driver.tier.status())
    assert "db3" in server.client.info("keyspace")
    with Driver(remote=f"redis://cache-user:{PASSWORD}@127.0.0.1:{server.port}") as driver:
        driver.until(lambda: "is unavailable" in caplog.text)
        shown += repr(driver.tier.status())
    assert f"127.0.0.1:{server.port}" in shown
    assert PASSWORD not in shown + caplog.text and "cache-user" not in shown + caplog.text


def test_a_reply_that_quotes_the_password_is_redacted():
    address = parse_address(f"valkey://:{PASSWORD}@127.0.0.1")
    assert PASSWORD not in repr(address) + address.redact(f"bad \n'{PASSWORD}'")
    assert address.redact(f"unknown command 'AUTH', with args beginning with: '{PASSWORD[:9]}'").endswith("'AUTH'")
    assert parse_address("valkey://u:p@127.0.0.1").redact("refused u p") == "refused *** ***"


@pytest.mark.parametrize(
    "url",
    [
        "http://:{}@host",
        "valkey://user:{}",
        "valkey://:a/{}@host",
        "valkey://user:1#{}@host",
        "valkey://user:1?{}@host",
        "valkey://[{}",
        "valkey://host?{}=1",
        "valkey://host?ssl_password={}",
        "valkeys://host?ssl_ca_certs=/{}",
        "valkeys://host?ssl_cert_reqs={}",
        "{}",
    ],
)
def test_a_malformed_url_is_refused_without_quoting_it(url):
    with pytest.raises(KvdError, match="--remote") as raised:
        parse_address(url.format(PASSWORD))
    assert PASSWORD not in str(raised.value) and raised.value.__cause__ is None
