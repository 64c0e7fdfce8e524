"""The units, installed into a scratch root by the manual's own commands."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kvd import protocol
from kvd.settings import DEFAULT_DIRECTORY, load_settings
from tests.support.daemon.cache_engine import WAIT_S
from tests.support.daemon.wire import DaemonProcess

REPOSITORY = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs the package systemd")


def run(*command):
    done = subprocess.run(list(map(str, command)), cwd=REPOSITORY, capture_output=True, text=True, timeout=2 * WAIT_S)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def assignments(path):
    return dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def root():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        os.chmod(name, 0o755)
        for line in re.findall(r"^install -D.*$", (REPOSITORY / "docs/systemd.md").read_text(), re.MULTILINE):
            run(*line.replace(" /etc/", f" {name}/etc/").split())
        yield Path(name)


def test_systemd_analyze_finds_nothing_to_say(root, tmp_path):
    for unit in (root / "etc/systemd/system").iterdir():
        # It insists that the programs exist.
        (tmp_path / unit.name).write_text(re.sub(r"/opt/kvd/bin/\w+", sys.executable, unit.read_text()))
    units = [tmp_path / name for name in ("kvd.service", "kvd.slice", "inferd@chat.service")]
    assert run("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", *units) == ""


@pytest.mark.parametrize("name", ["kvd.service", "inferd@.service"])
def test_a_unit_restarts_alone_and_keeps_the_pool_and_the_gpus(root, name):
    unit = assignments(root / "etc/systemd/system" / name)
    assert (unit["Type"], unit["Restart"], unit["LimitMEMLOCK"]) == ("notify", "always", "infinity")
    assert int(unit["WatchdogSec"]) > 0
    harmful = {"Requires", "BindsTo", "PartOf", "DynamicUser", "RemoveIPC", "MemoryDenyWriteExecute", "MemoryMax"}
    if name.startswith("inferd"):
        harmful |= {"PrivateDevices", "ProtectClock", "DeviceAllow"}
    assert not harmful & unit.keys()


def test_the_examples_are_valid_and_agree_on_the_directory(root):
    from inferd.cli import serve

    unit = (root / "etc/systemd/system/inferd@.service").read_text()
    variables = dict(re.findall(r"^Environment=(KVD_DIR)=(.*)$", unit, re.MULTILINE))
    variables |= assignments(root / "etc/inferd/chat.env")
    command = re.sub(r"\$\{?(\w+)\}?", lambda name: variables[name[1]], re.search("ExecStart=(.*)", unit)[1])
    flags = serve.make_context("serve", shlex.split(command)[2:]).params
    assert Path(flags["kvd_dir"]) == load_settings({}, root / "etc/kvd/kvd.toml", {}).directory == DEFAULT_DIRECTORY


# The interpreter may lie where other users cannot read, so this imports all that it needs before it becomes one.
AS_ANOTHER_USER = """
import os, sys, encodings.idna
from kvd.cli import main
from kvd.client import Client
from tests.support.daemon.cache_engine import *

directory, user, groups = sys.argv[1], int(sys.argv[2]), [int(group) for group in sys.argv[3:4] if group]
engine, prompt = CacheEngine("cpu", HYBRID[:1]), Prompt(2)
os.setgroups(groups), os.setgid(user), os.setuid(user)
with Client(directory, "n", engine.groups) as client:
    client.wait_attached(WAIT_S if groups else 0.3)
    print("stored", client.store(prompt.items(kv=in_place(2))).result(), len(restore(client, prompt, kv=in_place(2))))
print("open to it:", [path for path in sys.argv[4:] if os.access(path, os.R_OK) or os.access(path, os.W_OK)])
try:
    main(["status", "--dir", directory], standalone_mode=False)
except Exception as error:
    print(error)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_the_installed_daemon_notifies_systemd_and_serves_only_its_group(root):
    run("systemd-sysusers", f"--root={root}")
    run("systemd-tmpfiles", f"--root={root}", "--create", root / "etc/tmpfiles.d/kvd.conf")
    kvd_group = int(re.search(r"^kvd:x:(\d+):inferd$", (root / "etc/group").read_text(), re.MULTILINE)[1])
    inferd_user = int(re.search(r"^inferd:x:(\d+):", (root / "etc/passwd").read_text(), re.MULTILINE)[1])
    directory, disk = root / "dev/shm/kvd", root / "var/lib/kvd/disk"
    command = assignments(root / "etc/systemd/system/kvd.service")["ExecStart"].replace(" /etc/", f" {root}/etc/")
    flags = [*command.split()[2:], "--disk", str(disk), "--disk-size", "16M"]
    environment = os.environ | {"NOTIFY_SOCKET": str(root / "notify"), "WATCHDOG_USEC": "200000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(environment["NOTIFY_SOCKET"])
        systemd.settimeout(2 * WAIT_S)
        with DaemonProcess(directory, *flags, wait=False, env=environment, group=kvd_group, umask=0) as daemon:
            assert systemd.recv(4096).startswith(b"READY=1")
            assert [systemd.recv(4096) for _ in range(2)] == [b"WATCHDOG=1"] * 2

            member = run(sys.executable, "-c", AS_ANOTHER_USER, directory, inferd_user, kvd_group)
            assert "stored 2 0" in member and "TIER" in member
            assert daemon.ask(protocol.Flush()) == protocol.Ok()

            files = [path for folder in (directory, disk) for path in (folder, *folder.rglob("*"))]
            assert len(list(disk.iterdir())) > 0 and protocol.socket_path(directory) in files
            assert [path for path in files if path.stat().st_mode & 0o007] == []
            stranger = run(sys.executable, "-c", AS_ANOTHER_USER, directory, 54321, "", *files)
            assert "stored 0 2" in stranger and "open to it: []" in stranger
            assert "Permission denied" in stranger and "no permission to use" in stranger

            systemd.settimeout(0)  # Make room: the socket's queue is short, and what does not fit is dropped.
            with pytest.raises(BlockingIOError):
                while True:
                    systemd.recv(4096)
            systemd.settimeout(WAIT_S)
            daemon.process.send_signal(signal.SIGTERM)
            while (message := systemd.recv(4096)) == b"WATCHDOG=1":
                pass
            assert message == b"STOPPING=1"
            assert daemon.process.wait(WAIT_S) == 0
