"""Both programs as containers run them. It needs root, and each start compiles anew, so `make test` leaves it out."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kvd import protocol
from kvd.admin import Admin
from kvd.errors import KvdError
from tests.support import tiny
from tests.support.daemon.valkey_servers import free_ports
from tests.support.daemon.wire import wait_until
from tests.support.serving.server import SMALL, HttpClient
from tests.support.shared import ROOT

KVD_USER, INFERD_USER, GROUP = 54321, 54322, 54320
START_S = 900


class Containers:
    """They share one folder and, like the containers of a pod, the loopback interface."""

    def __init__(self, parent, model):
        self.shared, self.model, self.running = parent / "kvd", model, []
        self.shared.mkdir()
        os.chown(self.shared, 0, GROUP)  # as Kubernetes makes a volume for a pod with an fsGroup
        self.shared.chmod(0o2770)
        shutil.copytree(tiny.checkpoint("qwen3_5"), self.model)
        subprocess.run(["chmod", "-R", "a+rX", self.model], check=True)

    def start(self, user, *arguments):
        visible = ":".join(map(str, [sys.base_prefix, sys.prefix, ROOT, self.model]))
        environment = os.environ | {"VISIBLE": visible, "PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
        command = [Path(__file__).with_name("contain.sh"), user, self.shared, sys.executable, "-m", *arguments]
        self.running.append(subprocess.Popen(list(map(str, command)), env=environment))
        return self.running[-1]

    def kill(self, container):
        self.running.remove(container)
        container.kill()
        container.wait()

    def wait_for(self, condition):
        def holds():
            assert all(container.poll() is None for container in self.running)
            try:
                return condition()
            except (OSError, KvdError):
                return False

        wait_until(holds, START_S)

    def status(self):
        with Admin(self.shared) as admin:
            return admin.ask(protocol.GetStatus(), protocol.Status)

    def start_inferd(self, *flags):
        client, [port] = HttpClient(), free_ports(1)
        client.url = f"http://127.0.0.1:{port}"
        arguments = [self.model, "--skip-tokenizer-init", "--device", "cpu", "--port", port, *SMALL, *flags]
        client.container = self.start(INFERD_USER, "inferd", "serve", *arguments)
        self.wait_for(lambda: client.request("/health")[0] == 200)
        return client


@pytest.fixture
def containers(tmp_path):
    with tempfile.TemporaryDirectory(prefix="kvd-test-", dir="/dev/shm") as parent:
        containers = Containers(Path(parent), tmp_path / "model")
        yield containers
        for container in containers.running.copy():
            containers.kill(container)


@pytest.mark.timeout(4 * START_S)
def test_an_engine_hits_what_an_earlier_container_stored_in_an_earlier_kvd(containers):
    prompt, serve = tiny.prompt(0, 200), ["kvd", "serve", "--dir", "/kvd", "--ram", "64M"]
    kvd, inferd = containers.start(KVD_USER, *serve), containers.start_inferd("--kvd", "/kvd")
    containers.wait_for(lambda: containers.status().clients == 1)
    cold = inferd.complete(prompt)
    inferd.reset_prefix_cache()
    assert (cold.cached_tokens, containers.status().pid) == (0, 1)

    containers.kill(inferd.container)
    containers.wait_for(lambda: containers.status().clients == 0)
    containers.kill(kvd)
    containers.start(KVD_USER, *serve)
    inferd = containers.start_inferd("--kvd", "/kvd")
    containers.wait_for(lambda: containers.status().clients == 1)
    warm = inferd.complete(prompt)
    assert (warm.tokens, warm.tiers) == (cold.tokens, {"ram": 192})
    containers.wait_for(lambda: containers.status().estimate)


@pytest.mark.timeout(2 * START_S)
def test_an_engine_alone_fits_its_private_kvd_into_a_small_dev_shm(containers):
    inferd, prompt = containers.start_inferd(), tiny.prompt(1, 200)

    def hits_in_ram():
        inferd.reset_prefix_cache()
        return inferd.complete(prompt).tiers == {"ram": 192}

    containers.wait_for(hits_in_ram)
