"""What a start tells its operator."""

import os
import pwd
import signal
import types

import pytest
from click.testing import CliRunner

from kvd.cli import main
from kvd.daemon import serve
from kvd.errors import KvdError
from kvd.host import doctor, logind
from kvd.settings import Disk, Settings
from tests.support.daemon.wire import DaemonProcess, wait_until


def test_a_slow_start_says_so_in_the_log_and_in_status_and_can_be_interrupted(folder):
    (folder / "numba.py").write_text("import time\nwhile True:\n    time.sleep(0.05)\n")
    with DaemonProcess(folder / "kvd", wait=False, env=os.environ | {"PYTHONPATH": str(folder)}) as daemon:
        wait_until(lambda: "compiles" in daemon.log.read_text())
        result = CliRunner().invoke(main, ["status", "--dir", str(daemon.directory)])
        assert result.exit_code == 1 and "is starting" in result.stderr
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(60) == 0
        assert "no kvd is running" in CliRunner().invoke(main, ["status", "--dir", str(daemon.directory)]).stderr


@pytest.fixture
def set_remove_ipc(tmp_path, monkeypatch):
    """An ordinary user on a machine with logind, whose `busctl` is a script."""
    monkeypatch.setattr(logind, "os", types.SimpleNamespace(geteuid=lambda: 1000))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: types.SimpleNamespace(pw_name="operator"))
    monkeypatch.setattr(logind, "RUNNING", tmp_path)
    monkeypatch.setattr(logind, "LINGERING", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def answer(value):
        (tmp_path / "busctl").write_text(f"#!/bin/sh\necho b {value}\n")
        (tmp_path / "busctl").chmod(0o755)

    answer("true")
    return answer


@pytest.fixture
def refused_start(monkeypatch):
    monkeypatch.setattr("kvd.daemon.startup.os.umask", lambda mask: 0)

    def start(directory):
        with pytest.raises(KvdError) as refusal:
            serve(Settings(directory, ram_bytes=1 << 60))
        return str(refusal.value)

    return start


def test_the_start_and_doctor_warn_that_logind_will_delete_the_pool(folder, set_remove_ipc, refused_start, caplog):
    refused_start(folder)
    assert "when operator logs out; run `loginctl enable-linger operator`" in caplog.text
    check = doctor.run_checks(Settings(folder, ram_bytes=1 << 20))[0]
    assert check.level == "warning" and "enable-linger operator" in check.fix


@pytest.mark.parametrize("reason", ["lingering", "turned off", "system user", "no logind", "elsewhere"])
def test_a_pool_that_logind_spares_gets_no_warning(folder, tmp_path, monkeypatch, set_remove_ipc, reason):
    assert logind.threat_to(folder)
    {
        "lingering": (tmp_path / "operator").touch,
        "turned off": lambda: set_remove_ipc("false"),
        "system user": lambda: monkeypatch.setattr(logind.os, "geteuid", lambda: 999),
        "no logind": lambda: monkeypatch.setattr(logind, "RUNNING", tmp_path / "missing"),
        "elsewhere": lambda: None,
    }[reason]()
    assert logind.threat_to(folder / "../../../run/kvd" if reason == "elsewhere" else folder) is None


def test_doctor_finds_the_files_that_would_stop_a_start(folder):
    (folder / "groups").write_text("wheel")
    (folder / "kvd-index").write_text("of my books")
    checks = doctor.run_checks(Settings(folder, ram_bytes=1 << 20, disks=(Disk(folder, 1 << 20),)))
    assert [check.name for check in checks if check.level == "error"] == ["directory", "disk"]


def test_a_directory_that_no_socket_can_be_named_after_is_refused(folder, refused_start):
    assert "is not UTF-8" in refused_start(folder / os.fsdecode(b"caf\xe9")) and not os.listdir(folder)
