import os
import socket
import uuid

import pytest

from kvd.host.notify import notify, watchdog_interval_s


@pytest.fixture(params=["path", "abstract"])
def manager(request, tmp_path_factory, monkeypatch):
    name = str(tmp_path_factory.mktemp("sd") / "notify") if request.param == "path" else f"@kvd-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(name.replace("@", "\0"))
        listener.settimeout(10)
        monkeypatch.setenv("NOTIFY_SOCKET", name)
        yield listener


def test_each_message_is_one_datagram(manager):
    notify("READY=1\nSTATUS=serving")
    notify("WATCHDOG=1")
    assert [manager.recv(4096), manager.recv(4096)] == [b"READY=1\nSTATUS=serving", b"WATCHDOG=1"]


def test_a_manager_that_does_not_read_cannot_block_the_daemon(manager, caplog):
    for _ in range(5000):
        notify("WATCHDOG=1")
        if caplog.records:
            break
    assert "could not notify systemd" in caplog.text


def test_a_vanished_socket_is_only_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    notify("READY=1")
    assert "could not notify systemd" in caplog.text


def test_outside_systemd_nothing_is_said(monkeypatch, caplog):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    notify("READY=1")
    assert not caplog.records


@pytest.mark.parametrize(
    ("microseconds", "pid", "expected"),
    [
        ("30000000", None, 15.0),
        ("30000000", "own", 15.0),
        ("30000000", "0", None),
        ("0", None, None),
        ("soon", None, None),
        ("", None, None),
    ],
)
def test_the_watchdog_interval_is_half_the_deadline_of_this_process(monkeypatch, microseconds, pid, expected):
    monkeypatch.setenv("WATCHDOG_USEC", microseconds)
    monkeypatch.delenv("WATCHDOG_PID", raising=False)
    if pid:
        monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()) if pid == "own" else pid)
    assert watchdog_interval_s() == expected
