"""The flags that change what a running server does, each seen from outside."""

import dataclasses
import json
import shutil
import threading

import pytest

from inferd.errors import StartupError
from tests.support.hub import NAME, Hub
from tests.support.serving.scripted import InProcessServer, Loop, ScriptedEngine, text_model
from tests.support.serving.server import Server
from tests.support.serving.vocabularies import TOOL_TEMPLATE, write_hybrid_model

QUESTION = [{"role": "user", "content": "the weather"}]
MODELS_OWN = {"temperature": 0.5, "top_k": 20, "max_new_tokens": 7}
CONFIG = f"""
model: {NAME}
revision: v1
load-format: dummy
max-model-len: auto
seed: 5
enable-prefix-caching: false
override-generation-config:
  temperature: 5
default-chat-template-kwargs:
  enable_thinking: true
"""


def test_a_server_follows_its_config_file_and_its_flags(tmp_path):
    hub = Hub(tmp_path)
    shutil.rmtree(hub.folder)
    hub.folder.mkdir()
    write_hybrid_model(hub.folder, "qwen", TOOL_TEMPLATE)
    hub.branches = {"v1": hub.branches["v1"]}
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_OFFLINE": "0",
    }
    (tmp_path / "serve.yaml").write_text(CONFIG)
    flags = ["--config", tmp_path / "serve.yaml", "--download-dir", tmp_path / "downloads", "--hf-token", "hf_test"]
    flags += ["--hf-overrides.text_config.max_position_embeddings", "1K"]
    flags += ["--override-generation-config.max_new_tokens", 6]

    def samples(server):
        return [server.complete([1] * 200, 50, temperature=None) for _ in range(2)]

    try:
        with Server(NAME, *flags, env=env) as server:
            first, second = samples(server)
            assert json.loads(server.request("/v1/models")[1])["data"][0]["max_model_len"] == 1024
            tokens = server.post("/tokenize", {"messages": QUESTION})["tokens"]
            assert server.post("/detokenize", {"tokens": tokens})["prompt"].endswith("<think>\n")
        with Server(NAME, *flags, env=env) as server:
            assert [answer.tokens for answer in samples(server)] == [first.tokens, second.tokens]
    finally:
        hub.vanish()
    assert len(first.tokens) == 6 and first.tokens != second.tokens and second.cached_tokens == 0
    assert list(tmp_path.glob("downloads/**/tokenizer.json")) and not list(tmp_path.glob("home/**/config.json"))
    assert "agent-harnesses" not in hub.fetched  # The hub client's telemetry.
    assert hub.authorizations == {"Bearer hf_test"}


@pytest.fixture
def model(tmp_path):
    return text_model(tmp_path, "qwen", TOOL_TEMPLATE, MODELS_OWN)


@pytest.fixture
def asked(model):
    """The engine's request for a chat with these fields, on a server with these changes to its defaults."""
    loop = Loop()

    def ask(fields, **changes):
        changed = dataclasses.replace(model, defaults=model.defaults.changed(**changes))
        with InProcessServer(loop, ScriptedEngine(), changed) as server:
            server.say("a")
            server.post("/v1/chat/completions", {"messages": QUESTION} | fields)
            return server.engine.requests[0]

    yield ask
    loop.close()


def test_sampling_defaults_come_from_the_request_then_the_override_then_the_config(asked, tmp_path):
    def settings(fields, **changes):
        request = asked(fields, **changes)
        return (
            request.sampling.temperature,
            request.sampling.top_k,
            request.sampling.presence_penalty,
            request.max_tokens,
        )

    assert settings({}) == (0.5, 20, 0, 7)
    assert settings({"max_tokens": 50}) == (0.5, 20, 0, 50)
    overrides = {"top_k": None, "presence_penalty": 1.5, "max_new_tokens": 9}
    assert settings({"max_tokens": 50}, overrides=overrides) == (0.5, 0, 1.5, 9)
    assert settings({"presence_penalty": 0, "max_tokens": 3}, overrides=overrides) == (0.5, 0, 0, 3)
    assert settings({}, generation_config="vllm", overrides={"max_new_tokens": 9}) == (1, 0, 0, 9)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/generation_config.json").write_text('{"top_k": 3, "max_new_tokens": 4}', encoding="utf-8-sig")
    assert settings({"max_tokens": 50}, generation_config=str(tmp_path / "other")) == (1, 3, 0, 4)


def test_a_requests_own_variables_and_seed_win(asked, model):
    def thinks(fields):
        prompt = asked(fields, template_variables={"enable_thinking": True}).prompt
        return model.tokenizer.added_ids["<think>"] in prompt

    assert thinks({}) and not thinks({"reasoning_effort": "none"})
    assert not thinks({"chat_template_kwargs": {"enable_thinking": False}})
    assert asked({"seed": 3}, seed=5).sampling.seed == 3 and asked({}).sampling.seed is None
    assert asked({}, seed=0).sampling.seed not in (None, asked({}, seed=1).sampling.seed)


def test_a_folders_bad_default_stops_the_start(model, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": -1}')
    with pytest.raises(StartupError, match="temperature"):
        model.defaults.changed(generation_config=str(tmp_path))
