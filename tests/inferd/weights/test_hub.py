"""Hub names, against a stand-in for the hub on loopback."""

import hashlib
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from inferd.errors import StartupError
from inferd.models.shard import Shard
from inferd.weights import safetensors_file
from tests.support import tiny
from tests.support.model_driver import source_of

NAME, COMMIT = "someone/tiny", "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.folder / self.path.rpartition("/")[2]
        known = self.path.startswith(f"/{NAME}/")
        data = path.read_bytes() if known and path.exists() else b""
        self.send_response(200 if data else 404)
        if not data:
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.fetched = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "published"), []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def digest_of(model):
    return source_of(model).load("cpu", Shard()).weights_digest


@pytest.mark.parametrize("indexed", [False, True])
def test_weights_are_fetched_only_to_load_them_and_then_work_offline(indexed, hub):
    if indexed:
        (hub.folder / "model.safetensors").rename(hub.folder / "odd.name")
        (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "odd.name"}}')
    source_of(NAME, load_format="dummy").load("cpu", Shard())
    assert hub.fetched == ["config.json"]
    assert digest_of(NAME) == digest_of(hub.folder)
    hub.shutdown()
    hub.server_close()
    assert digest_of(NAME) == digest_of(hub.folder)


def test_the_hubs_digest_is_trusted_until_the_cached_file_changes(hub, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(safetensors_file, "hashlib", None)
        digest = digest_of(NAME)
    link = next((tmp_path / "cache").glob("*/snapshots/*/model.safetensors"))
    status = link.stat()
    while link.stat().st_ctime_ns <= link.lstat().st_ctime_ns:  # File times advance in ticks.
        with link.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\0\0\0\0")
    os.utime(link, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest_of(NAME) != digest


@pytest.mark.parametrize("name", ["someone/else", "not a name", "a/b/c", "", "x" * 5000])
def test_an_unknown_name_is_refused(name, hub):
    with pytest.raises(StartupError, match="folder"):
        source_of(name)
