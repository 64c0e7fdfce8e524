"""Hub names, against a stand-in for the hub on loopback."""

import json
import threading
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from inferd.config import EngineConfig
from inferd.engine.planning import describe
from inferd.errors import StartupError
from inferd.models.shard import Shard
from inferd.text.checkpoint import read_generation
from inferd.weights import digests
from inferd.weights.files import ModelFiles
from tests.support.hub import FIRST, NAME, Hub
from tests.support.model_driver import source_of


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(tmp_path)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.vanish()


def digest_of(model, **flags):
    return source_of(model, **flags).load("cpu", Shard()).weights_digest


def started(model, **flags):
    """All that a server takes from the model's files."""
    config = EngineConfig(model=str(model), **flags)
    tokenizer = (ModelFiles.of_tokenizer(config).with_tokenizer() / "tokenizer.json").read_text()
    defaults, _ = read_generation(str(ModelFiles.of_model(config).with_settings()), {})
    return source_of(model, **flags).spec.identity, digest_of(model, **flags), defaults, tokenizer


@pytest.mark.parametrize("indexed", [False, True])
def test_weights_are_fetched_only_to_load_them_and_then_work_offline(indexed, hub):
    if indexed:
        (hub.folder / "model.safetensors").rename(hub.folder / "odd.name")
        (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "odd.name"}}')
    source_of(NAME, load_format="dummy").load("cpu", Shard())
    assert hub.fetched == ["config.json", "generation_config.json"]
    assert started(NAME) == started(hub.folder)
    hub.vanish()
    assert started(NAME) == started(hub.folder)


@pytest.mark.parametrize("status", [503, 429, 403])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "chat_template.jinja", "model.safetensors"])
def test_a_failing_hub_is_not_taken_to_lack_a_file(name, status, hub):
    hub.failures[name] = status
    with pytest.raises(StartupError, match=f"the hub answered with status {status}"):
        started(NAME)
    hub.failures.clear()
    assert started(NAME) == started(hub.folder)


def test_a_mirrors_plain_404_means_that_a_file_is_absent_and_is_remembered(hub):
    hub.failures = dict.fromkeys(["chat_template.jinja", "hf_quant_config.json", "model.safetensors.index.json"], 404)
    assert started(NAME) == started(hub.folder)
    hub.failures["*"] = 503
    assert started(NAME) == started(hub.folder)


@pytest.mark.parametrize("status", [503, 429, 403, 401])
def test_a_cached_model_starts_while_the_hub_fails(status, hub, caplog):
    expected = started(NAME)
    hub.commit()
    hub.failures["*"] = status
    assert started(NAME) == expected
    assert f"Using the cached commit {FIRST} of {NAME}, since the hub answered with status {status}" in caplog.text


@pytest.mark.parametrize("switched_off", [False, True])
def test_a_plan_or_a_failed_download_of_a_new_commit_leaves_the_cached_one_able_to_start(
    switched_off, hub, monkeypatch
):
    expected = started(NAME)
    hub.commit()
    describe(EngineConfig(model=NAME), None)
    for name in ("model.safetensors", "tokenizer.json"):
        hub.failures = {name: 503}
        with pytest.raises(StartupError, match=f"cannot fetch {name}"):
            digest_of(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if switched_off else hub.vanish()
    assert started(NAME) == expected


def test_a_new_commit_is_the_one_for_offline_starts_once_it_was_loaded(hub):
    started(NAME)
    expected = started(hub.commit())
    digest_of(NAME)
    hub.vanish()
    assert started(NAME) == expected


def test_a_branch_that_another_program_moved_is_explained_offline(hub):
    from huggingface_hub import hf_hub_download

    expected = started(NAME)
    hub.commit()
    hf_hub_download(NAME, "config.json")
    hub.vanish()
    with pytest.raises(StartupError, match=f"--revision can name another cached commit: {FIRST}"):
        digest_of(NAME)
    assert started(NAME, revision=FIRST) == expected


@pytest.mark.parametrize("revision", ["v1", FIRST])
def test_a_revision_and_a_download_dir_apply_to_every_file(revision, hub, tmp_path):
    hub.commit()
    flags = {"revision": revision, "download_dir": str(tmp_path / "elsewhere")}
    assert started(NAME, **flags) == started(hub.folder)
    assert started(NAME, tokenizer_revision="main", **flags)[-1] == "the second"
    hub.vanish()
    assert started(NAME, **flags) == started(hub.folder)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("revision", "message"), [("v9", "has no revision 'v9'"), ("../x", "no name of a branch")])
def test_an_unknown_revision_is_refused(revision, message, hub):
    with pytest.raises(StartupError, match=message):
        source_of(NAME, revision=revision)


def test_a_tokenizer_may_come_from_a_repository_without_a_config(hub):
    (hub.folder / "config.json").unlink()
    for _ in range(2):
        assert (ModelFiles(NAME).with_tokenizer() / "tokenizer.json").read_text() == "the first"


def test_what_the_quantisation_file_shows_is_refused_before_any_weights_are_fetched(hub):
    (hub.folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(StartupError, match="W4A8_AWQ"):
        describe(EngineConfig(model=NAME), None)
    assert "model.safetensors" not in hub.fetched


def test_what_the_hubs_client_downloaded_is_not_hashed(hub, monkeypatch):
    expected = digest_of(hub.folder)
    monkeypatch.setattr(digests, "hashlib", None)
    assert digest_of(NAME) == expected


@pytest.mark.parametrize("name", ["someone/else", "not a name", "a/b/c", "", "x" * 5000], ids=range(5))
def test_an_unknown_name_is_refused(name, hub):
    with pytest.raises(StartupError, match="folder"):
        source_of(name)
