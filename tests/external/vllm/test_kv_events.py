"""vLLM's own classes read inferd's KV events."""

import json
import shlex
import tempfile

import msgspec
import pytest

from tests.support.engines import real_vllm
from tests.support.serving.router import TOPIC, Router
from tests.support.serving.server import Server, wait_for

# It writes each batch again from vLLM's objects, so a field that they lack or a value that they refuse would show.
_THROUGH_VLLM = """
import pathlib, sys, msgspec
from vllm.distributed.kv_events import KVEventBatch
from vllm.v1.kv_cache_interface import KVCacheSpecKind
path = pathlib.Path(sys.argv[1])
batches = [msgspec.msgpack.decode(payload, type=KVEventBatch) for payload in msgspec.msgpack.decode(path.read_bytes())]
for batch in batches:
    for event in batch.events:
        KVCacheSpecKind(getattr(event, "kv_cache_spec_kind", "unknown"))
path.write_bytes(msgspec.msgpack.encode(batches))
"""


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5", "mamba"), ("gemma4", "sliding_window")])
def test_vllms_classes_keep_every_field_of_every_event(tmp_path, family, kind):
    folder, prompt = real_vllm.write_tiny(family, tmp_path / "model"), list(range(200))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as sockets, Router(endpoint := f"ipc://{sockets}/live") as router:
        events = json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint, "topic": TOPIC})
        with Server(folder, "--skip-tokenizer-init", "--max-model-len", 1024, "--kv-events-config", events) as server:
            server.complete(prompt, 1)
            server.complete(prompt, 1, cache_salt="salt")

            def media():
                return {router.read().medium(group, prompt[:192], "salt") for group in range(2)}

            wait_for(lambda: media() == {"GPU"})
            server.reset_prefix_cache()
            wait_for(lambda: media() == {"CPU"})
    (path := tmp_path / "batches").write_bytes(msgspec.msgpack.encode(router.payloads))
    log = tmp_path / "log"
    assert real_vllm.in_build(shlex.join(["python", "-c", _THROUGH_VLLM, str(path)]), log).wait() == 0, log.read_text()
    ours = list(map(msgspec.msgpack.decode, router.payloads))
    assert msgspec.msgpack.decode(path.read_bytes()) == ours
    sent = [event for _, events, _ in ours for event in events]
    assert {event["type"] for event in sent} == {"BlockStored", "BlockRemoved", "AllBlocksCleared"}
    assert {event.get("kv_cache_spec_kind") for event in sent} == {None, "full_attention", kind}
    assert any("extra_keys" in event for event in sent)
