"""Real Valkey or Redis servers on loopback, alone or as a cluster."""

import contextlib
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon.wire import wait_until

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def make_certificate(folder: Path, name="IP:127.0.0.1"):
    """A self-signed certificate and its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program to make a certificate")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=kvd-test"
    arguments = ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return certificate, key


class Server:
    def __init__(self, folder: Path, *, password=None, tls=None, cluster=False):
        if PROGRAM is None:
            pytest.skip("needs valkey-server or redis-server on PATH (Debian: apt-get install redis-server)")
        self._valkey = pytest.importorskip("valkey")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.password, self._tls, self._cluster = folder, password, tls, cluster
        for _ in range(5):  # Another program may take a port between our choice and the server's bind.
            self.port, self.bus_port = free_ports(2)
            if self.start():
                return
        raise RuntimeError(f"{PROGRAM} did not start: {(folder / 'log').read_text()[-1000:]}")

    @property
    def url(self):
        login = f":{self.password}@" if self.password else ""
        if self._tls:
            return f"valkeys://{login}127.0.0.1:{self.port}?ssl_ca_certs={self._tls[0]}"
        return f"valkey://{login}127.0.0.1:{self.port}"

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "dir": self.folder, "save": "", "appendonly": "no"}
        if self.password:
            options["requirepass"] = self.password
        if self._tls:
            certificate, key = self._tls
            options |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no", "tls-cluster": "yes"}
            options |= {"tls-cert-file": certificate, "tls-key-file": key, "tls-ca-cert-file": certificate}
        if self._cluster:
            options |= {"cluster-enabled": "yes", "cluster-port": self.bus_port, "cluster-require-full-coverage": "no"}
        arguments = [text for name, value in options.items() for text in (f"--{name}", str(value))]
        log = self.folder / "log"
        with log.open("w") as file:
            self.process = subprocess.Popen([PROGRAM, *arguments], stdout=file, stderr=file)
        wait_until(lambda: self.process.poll() is not None or "Ready to accept" in log.read_text())
        tls = {"ssl": True, "ssl_ca_certs": str(self._tls[0])} if self._tls else {}
        self.client = self._valkey.Valkey("127.0.0.1", self.port, password=self.password, socket_timeout=60, **tls)
        return self.process.poll() is None

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.client.close()
        self.process.kill()
        self.process.wait()


class Cluster:
    """Three primaries without replicas, each of which goes on serving when another dies."""

    def __init__(self, folder: Path, **options):
        self.nodes = []
        try:
            for index in range(3):
                node = Server(folder / f"node{index}", cluster=True, **options)
                self.nodes.append(node)
                slots = (16384 * index // 3, 16384 * (index + 1) // 3 - 1)
                node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
                for other in self.nodes[:-1]:
                    node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
            wait_until(lambda: all(map(self._ready, self.nodes)))
        except BaseException:
            self.close()
            raise
        self.url = self.nodes[0].url

    @staticmethod
    def _ready(node):
        info = node.client.execute_command("CLUSTER", "INFO")
        return b"cluster_state:ok" in info and b"cluster_slots_ok:16384" in info

    def close(self):
        for node in self.nodes:
            node.close()
