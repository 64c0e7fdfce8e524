"""The parts of the vLLM connector that run without vLLM. tests/external/vllm has the rest."""

import json
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.vllm_worker import MODELS, Engine, Model, PageGroup
from kvd.client import NO_TENANT, Client, KvdError, PrivateDaemon
from kvd.engines.vllm import check_version
from kvd.engines.vllm import worker as worker_module
from kvd.engines.vllm.retention import Retention
from kvd.engines.vllm.worker import Worker
from tests.support.daemon.wire import wait_until

SMALL = Model(3, [PageGroup("state", 32, 1008), PageGroup("window", 16, 2048, 40), PageGroup("paged", 32, 2048)])


@pytest.fixture(scope="module")
def kvd():
    with PrivateDaemon((4 << 30) if torch.cuda.is_available() else (16 << 20)) as daemon:
        yield daemon.directory


@pytest.fixture
def start(kvd, request, monkeypatch):
    monkeypatch.setattr(worker_module, "FENCE_PATIENCE_S", 60)

    def start(engine):
        client = Client(kvd, request.node.name, engine.groups)
        request.addfinalizer(client.close)
        assert client.wait_pinned(120)
        return Worker(client, engine.groups)

    return start


def succeeds(worker):
    (finished,) = wait_until(worker.finished)
    return finished.succeeded


@pytest.mark.parametrize("blocks_per_chunk", [1, 2])
@pytest.mark.parametrize(
    ("model", "device"),
    [(SMALL, "cpu"), *(pytest.param(model, "cuda", marks=pytest.mark.gpu) for model in MODELS.values())],
)
def test_a_load_brings_the_stored_bytes_and_touches_no_other(start, model, device, blocks_per_chunk):
    engine = Engine(model, 3200 if device == "cuda" else 256, blocks_per_chunk, device)
    worker, objects, (sources, targets) = start(engine), engine.new_prompt(), engine.scattered()
    expected = engine.memory.clone()
    for group, source, target in zip(model.groups, sources, targets, strict=True):
        skipped = 0 if group.kind == "state" else blocks_per_chunk - 1  # vLLM has those pages itself
        pages, size_bytes = (source[skipped:].tolist(), target[skipped:].tolist()), group.page_bytes
        expected[:, pages[1], :size_bytes] = expected[:, pages[0], :size_bytes]
    worker.store(1, objects, engine.pointers(sources), NO_TENANT)
    worker.make_compute_wait({1, 99})
    for source in sources:  # as the next step would, without waiting for the store's end
        engine.memory[:, source.tolist()] = expected[:, source.tolist()] = 7
    assert succeeds(worker)
    worker.load(2, objects, engine.pointers(targets, skipped=1))
    assert succeeds(worker) and torch.equal(engine.memory, expected)


def test_an_object_with_a_placeholder_for_a_page_is_not_stored_and_its_load_fails(start):
    engine = Engine(SMALL, 256, 2, "cpu")
    worker, objects, (sources, targets) = start(engine), engine.new_prompt(), engine.scattered()
    sources[1][0] = 0
    worker.store(1, objects, engine.pointers(sources), NO_TENANT)
    assert not succeeds(worker)
    worker.load(2, objects, engine.pointers(targets))
    assert not succeeds(worker)
    assert engine.same_bytes([sources[0], sources[1][2:], sources[2]], [targets[0], targets[1][2:], targets[2]])


def test_a_release_spares_what_another_live_lease_retains():
    class Index:
        def touch(self, keys, retain_s):
            calls.append((dict(keys), retain_s))

    calls, retention = [], Retention(Index())
    retention.retain((1, "a"), {("kv", b"own"), ("state", b"shared"), ("window", b"lapsed")}, 100)
    retention.retain((2, "a"), {("state", b"shared")}, 100)
    retention.retain((1, "b"), {("window", b"lapsed")}, 0.001)
    time.sleep(0.01)
    retention.release((1, "a"))
    assert calls[-1] == ({"kv": b"own", "window": b"lapsed"}, 0)


@pytest.mark.parametrize("version", ["0.35.2", "0.360.0", "0.37.0rc1", "dev"])
def test_another_version_of_vllm_is_refused_with_the_one_that_works(version):
    check_version("0.36.1+cu130")
    with pytest.raises(KvdError, match=f"works with vLLM 0.36, and this is {version}"):
        check_version(version)


def test_the_flags_survive_a_shell_whatever_the_directory_is_called(tmp_path):
    directory = tmp_path / "my [kv]* 'é' \\ $HOME?"
    script = 'shopt -s failglob; printf "%s\\n" $("$0" -m kvd flags vllm --dir "$1")'
    words = subprocess.check_output(["bash", "-c", script, sys.executable, directory], text=True).splitlines()
    assert words[::2] == ["--kv-transfer-config", "--enable-prompt-tokens-details"]
    assert json.loads(words[1])["kv_connector_extra_config"]["kvd_dir"] == str(directory)
