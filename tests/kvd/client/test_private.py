import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kvd import protocol
from kvd.admin import Admin
from kvd.client import Client, KvdError, PrivateDaemon, private
from tests.support.daemon.cache_engine import HYBRID, WAIT_S, CacheEngine, Prompt, in_place, restore
from tests.support.daemon.wire import wait_until

REPOSITORY = Path(__file__).parents[3]


def daemon_pid(directory):
    try:
        with Admin(directory) as admin:
            return admin.ask(protocol.GetStatus(), protocol.Status).pid
    except KvdError:
        return None


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def test_a_private_daemon_comes_back_after_a_crash_and_is_gone_after_close(monkeypatch):
    monkeypatch.setenv("KVD_DISK", "meant for another daemon")
    prompt, groups = Prompt(2), CacheEngine("cpu", HYBRID[:1]).groups
    with PrivateDaemon(4 << 20) as daemon, Client(daemon.directory, "n", groups) as client:
        assert client.wait_attached(WAIT_S)
        assert client.store(prompt.items(kv=in_place(2))).result(WAIT_S) == 2
        first = daemon_pid(daemon.directory)
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not restore(client, prompt, kv=in_place(2)) and daemon_pid(daemon.directory) != first)
        second = wait_until(lambda: daemon_pid(daemon.directory))
    daemon.close()
    assert has_ended(second) and not daemon.directory.exists()


def test_nothing_is_left_when_the_owners_process_group_is_killed():
    script = "from kvd.client import *; daemon = PrivateDaemon(4 << 20); print(daemon.directory, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=REPOSITORY, start_new_session=True, **pipes) as owner:
        directory = Path(owner.stdout.readline().decode().strip())
        pid = wait_until(lambda: daemon_pid(directory))
        os.killpg(owner.pid, signal.SIGKILL)
    wait_until(lambda: has_ended(pid) and not directory.exists())


def test_abandoned_directories_are_removed_and_live_ones_and_other_peoples_are_not(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        monkeypatch.setattr(private, "SHARED_MEMORY", Path(parent))
        for name in ("kvd-private-abandoned", "kvd-private-my"):
            (Path(parent) / name).mkdir()
        (Path(parent) / "kvd-private-abandoned/kvd.private").touch()
        with PrivateDaemon(1 << 20) as first, PrivateDaemon(1 << 20) as second:
            assert set(Path(parent).iterdir()) == {first.directory, second.directory, Path(parent) / "kvd-private-my"}


def test_a_pool_that_does_not_fit_is_refused_with_the_numbers(monkeypatch):
    monkeypatch.setattr(private, "_FREEING_S", 0)
    with pytest.raises(KvdError, match=rf"needs {1 << 55} bytes .* only \d+ bytes"):
        PrivateDaemon(1 << 55)
    with pytest.raises(KvdError, match="at least"):
        PrivateDaemon(0)


def test_the_manuals_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/client.md").read_text(), re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out == "restored 192 of 200 tokens\n"
