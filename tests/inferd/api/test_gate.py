"""Limits, keys, CORS and TLS, in front of a scripted engine."""

import asyncio
import gzip
import hashlib
import http.client
import json
import os
import socket
import ssl
import subprocess

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.api import decoding
from inferd.api.encoding import encode_in_steps
from inferd.api.errors import ApiError
from inferd.api.gate.budget import Budget, Share
from inferd.api.gate.listener import Certificates
from inferd.api.settings import Cors, Tls
from inferd.errors import StartupError
from inferd.text.tokenizer import Tokenizer
from kvd.scope import Scope
from kvd.tenants import NO_TENANT, tenant_id, tenant_label
from tests.support.abuse import clients
from tests.support.serving.server import wait_for

CHAT, COMPLETIONS = clients.CHAT, clients.COMPLETIONS
JSON = st.recursive(
    st.none() | st.integers(0, 99) | st.text('\\",[]{}é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('\\",[{'), inner),
    max_leaves=20,
)


def ask(server, method, path, body=None, headers=None, tls=None, host="127.0.0.1"):
    kind, more = (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
    connection = kind(host, server.port, timeout=60, **more)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read()
    finally:
        connection.close()


def values_in(value):
    items = value.values() if isinstance(value, dict) else value
    return max(1, len(value)) + sum(map(values_in, items)) if isinstance(value, dict | list) else 0


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(JSON, st.integers(1, 9))
def test_values_are_counted_and_encoded_rightly_wherever_a_slice_ends(value, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_SLICE_BYTES", size)
        patch.setattr("inferd.api.encoding._ITEMS_AT_ONCE", size)
        assert decoding.count_values(json.dumps(value).encode()) == values_in(value)
        assert encode_in_steps(value) == msgspec.json.encode(value)


def test_commas_in_text_and_token_ids_do_not_count_as_values(scripted):
    server = scripted()
    server.say("X")
    assert server.request(COMPLETIONS, {"prompt": [1], "user": '[",' * 400_000})[0] == 200
    assert len(server.complete([[1] * 4000] * 130, 1).body["choices"]) == 130
    for prompt, cause in [
        ([[]] * 600_000, "at most 2048 prompts"),
        ([""] * 600_000, "at most 2048 prompts"),
        ([1] * 600_000, "600000 for the prompt"),
        ([[1], [[]] * 600_000], "maximum context length"),
    ]:
        status, data = server.request(COMPLETIONS, {"prompt": prompt})
        assert status == 400 and cause in data.decode()


def test_a_compressed_body_is_limited_by_its_real_size(scripted):
    assert scripted().request(COMPLETIONS, gzip.compress(b" " * (17 << 20)), {"Content-Encoding": "gzip"})[0] == 413


def test_a_full_budget_ends_an_outsized_holder_but_not_a_peer():
    budget, ended = Budget(100, "tests"), []
    large, peer, small = (Share(budget, lambda _, name=name: ended.append(name)) for name in ("large", "peer", "small"))
    large.take(95)
    with pytest.raises(ApiError):
        peer.take(50)
    assert not ended
    small.take(10)
    large.give_back(95)
    assert (ended, budget.held_bytes) == (["large"], 10)


def test_a_small_request_gets_in_while_stalled_uploads_fill_the_budget(scripted):
    server = scripted()
    server.say("X")
    uploads = server.app.commons.uploads
    uploads.capacity_bytes = 100_000

    async def beside_it():
        stalled = asyncio.create_task(clients.visit(server.url, COMPLETIONS, b" " * 100_001, missing_bytes=1))
        await asyncio.to_thread(wait_for, lambda: uploads.held_bytes == 100_000)
        assert await clients.visit(server.url, COMPLETIONS, {"prompt": [1]}) == (200, None)
        assert await stalled == (429, "server_busy")

    asyncio.run(beside_it())
    wait_for(lambda: uploads.held_bytes == server.app.commons.held.held_bytes == 0)


def test_a_stream_that_falls_far_behind_is_closed(scripted, monkeypatch):
    monkeypatch.setattr("inferd.api.core.backlog.MAX_REPLY_BYTES", 1 << 20)
    server = scripted()
    server.engine.script = [65] * 4000 + [None]
    asyncio.run(asyncio.wait_for(clients.unread_stream(server.url), 25))
    wait_for(lambda: not server.engine.running and not server.app.commons.held.held_bytes)


def test_a_large_whole_reply_equals_its_stream(scripted):
    server = scripted()
    server.say("the city " * 700)
    body = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 3}
    (whole,), chunks = server.post(CHAT, body)["choices"], [each["choices"][0] for each in server.stream(CHAT, body)]
    assert whole["message"]["content"] == "the city " * 700 and len(json.dumps(whole)) > 256 << 10
    assert whole["logprobs"]["content"] == [entry for chunk in chunks for entry in chunk["logprobs"]["content"]]


def test_probes_get_through_when_requests_hold_nearly_all_connections(scripted):
    server = scripted(settings={"max_connections": 16})
    server.engine.script = [5, None]
    streams = [server.stream(COMPLETIONS, {"prompt": [1]}) for _ in range(14)]
    for stream in streams:
        next(stream)
    status, data = server.request(COMPLETIONS, {"prompt": [1]})
    assert (status, json.loads(data)["error"]["code"]) == (429, "server_busy")
    assert json.loads(server.request("/load")[1]) == {"server_load": 14}
    for stream in streams:
        stream.close()
    wait_for(lambda: not len(server.app.commons.connections))


@pytest.mark.parametrize("idle_s", [0.2, 600])
def test_an_idle_connection_and_an_endless_head_are_closed(scripted, monkeypatch, idle_s):
    monkeypatch.setattr("inferd.api.gate.connections.IDLE_S", idle_s)
    with socket.create_connection(("127.0.0.1", scripted().port), timeout=60) as client:
        if idle_s > 1:
            client.sendall(b"GET /health HTTP/1.1\r\n" + b"".join(b"A%d: %s\r\n" % (n, b"a" * 8000) for n in range(9)))
        assert client.recv(1) == b""


def test_a_queue_limit_that_was_asked_for_counts_running_sequences_and_answers_503(scripted):
    server = scripted(settings={"max_queued": 2})
    server.engine.script = [5, None]
    stream = server.stream(COMPLETIONS, {"prompt": [1], "n": 2})
    next(stream)
    status, headers, _ = ask(server, "POST", COMPLETIONS, b'{"prompt": [1]}')
    assert (status, headers["Retry-After"]) == (503, "1")
    stream.close()


def salts(server, *callers):
    server.say("X")
    for headers, salt in callers:
        assert server.request(COMPLETIONS, {"prompt": [1], "cache_salt": salt}, headers)[0] == 200
    return [request.cache_salt for request in server.engine.requests[-len(callers) :]]


def test_each_of_several_keys_has_a_cache_of_its_own(scripted):
    one, two, server = {"Authorization": "Bearer one"}, {"x-api-key": "two"}, scripted(api_keys=["one", "two"])
    own = salts(server, (one, None), (two, None), (one, "s"), (two, "s"))
    assert len({"", "s", *own}) == 6
    assert salts(server, (two, own[0]))[0] not in own
    assert salts(scripted(api_keys=["three", "one"]), (one, None)) == own[:1]
    assert salts(scripted(api_keys=["one", "one"]), (one, None), (one, "s")) == ["", "s"]
    shared = scripted(api_keys=["one", "two"], settings={"share_cache_between_keys": True})
    assert salts(shared, (one, None), (two, "s")) == ["", "s"]


def test_a_request_can_be_evicted_by_its_key_its_logged_tenant_or_its_salt(scripted):
    one, server = {"Authorization": "Bearer one"}, scripted(api_keys=["one", "two"])
    salts(server, (one, None), (one, "s"))
    logged = "key-" + hashlib.sha256(b"one").hexdigest()[:16]
    assert [request.tenant for request in server.engine.requests] == [tenant_label("one"), tenant_label(logged, "s")]
    salts(server := scripted(api_keys=["one"]), (one, None), (one, "s"))
    assert [request.tenant for request in server.engine.requests] == [NO_TENANT, tenant_label("s")]


def test_an_eviction_empties_what_the_tokenizer_remembers(scripted, monkeypatch):
    server, emptied = scripted(), []
    forget = Tokenizer.forget
    monkeypatch.setattr(
        Tokenizer, "forget", lambda self: emptied.append((len(self._pieces), forget(self), len(self._pieces)))
    )
    assert server.request("/tokenize", {"prompt": "a secret " * 100})[0] == 200
    for listener in server.engine.on_forget:
        listener(Scope())
    [(before, _, after)] = emptied
    assert before > after == 0


def test_a_tenants_eviction_takes_its_stored_responses_and_no_others(scripted):
    server, callers = scripted(api_keys=["one", "two"]), [{"x-api-key": "one"}, {"x-api-key": "two"}]
    server.say("X")
    ids = [json.loads(server.request("/v1/responses", {"input": "hi"}, caller)[1])["id"] for caller in callers]
    for scope, statuses in ((Scope(), [200, 200]), (Scope(tenant=tenant_id("one")), [404, 200])):
        for listener in server.engine.on_forget:
            listener(scope)
        assert [
            server.request(f"/v1/responses/{id}", None, caller)[0] for id, caller in zip(ids, callers, strict=True)
        ] == statuses


def test_a_scraper_needs_no_key_that_buys_inference(scripted):
    scraper, paths = {"Authorization": "Bearer s"}, ["/ping", "/metrics", "/load", "/version", "/v1/models"]

    def allowed(server, headers=None):
        return [path for path in paths if server.request(path, None, headers)[0] != 401]

    keyed = scripted(api_keys=["a"], settings={"metrics_keys": ("s",)})
    assert (allowed(keyed), allowed(keyed, scraper)) == (paths[:1], paths[:4])
    assert allowed(keyed, {"Authorization": "Bearer a"}) == paths
    assert keyed.request(COMPLETIONS, {"prompt": [1]}, scraper)[0] == 401
    assert allowed(scripted(api_keys=["a"], settings={"public_metrics": True})) == paths[:4]


def test_only_allowed_origins_may_call_from_a_browser(scripted):
    page = {"Origin": "https://chat.example"}
    preflight = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "Authorization"}
    assert "Access-Control-Allow-Origin" not in ask(scripted(), "GET", "/v1/models", None, page)[1]
    cors = Cors((page["Origin"],), ("POST",), ("Authorization",), credentials=True)
    server = scripted(api_keys=["a"], settings={"cors": cors})
    server.say("X")
    status, headers, _ = ask(server, "OPTIONS", CHAT, None, preflight)
    assert (status, headers["Access-Control-Allow-Headers"]) == (200, "authorization")
    for name in preflight:
        assert ask(server, "OPTIONS", CHAT, None, preflight | {name: "other"})[0] == 400
    for key, expected in [("a", 200), ("wrong", 401)]:
        status, headers, _ = ask(
            server, "POST", COMPLETIONS, b'{"prompt":[1],"stream":true}', page | {"x-api-key": key}
        )
        assert (status, headers["Access-Control-Allow-Origin"]) == (expected, page["Origin"])
        assert headers["Access-Control-Allow-Credentials"] == "true"
    assert "Access-Control-Allow-Origin" not in ask(server, "GET", "/health", None, {"Origin": "https://other"})[1]


def test_the_host_of_two_colons_takes_both_families(scripted):
    server = scripted(settings={"host": "::"})
    has_loopback = "0" * 31 + "1" in open("/proc/net/if_inet6").read()  # noqa: SIM115
    for host in ["127.0.0.1", *["::1"] * has_loopback]:
        assert ask(server, "GET", "/health", host=host)[0] == 200


def certificate(path, *more):
    """One file with a key and a certificate that it has signed itself."""
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj"]
    command += [f"/CN={path.stem}", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-", *(more or ["-nodes"])]
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return str(path)


def test_tls_checks_clients_and_takes_a_renewed_certificate(scripted, tmp_path):
    ours, renewed, theirs = (certificate(tmp_path / f"{name}.pem") for name in ("ours", "renewed", "theirs"))
    server = scripted(settings={"tls": Tls(ours, ca_certs=theirs, cert_reqs=2, refresh=True)})
    server.say("the city " * 700)
    first, second = (ssl.create_default_context(cafile=path) for path in (ours, renewed))
    for refused in (first, None):
        with pytest.raises((OSError, http.client.HTTPException)):
            ask(server, "GET", "/health", tls=refused)
    for context in (first, second):
        context.load_cert_chain(theirs)
    body = b'{"prompt": [1], "max_tokens": 4000, "logprobs": 3, "n": 2}'
    assert json.loads(ask(server, "POST", COMPLETIONS, body, tls=first)[2])["choices"][1]["text"] == "the city " * 700
    (tmp_path / "ours.pem").write_text("half written")
    assert ask(server, "GET", "/health", tls=first)[0] == 200
    os.replace(renewed, ours)
    assert ask(server, "GET", "/health", tls=second)[0] == 200
    wait_for(lambda: not len(server.app.commons.connections))


def test_unusable_tls_files_are_named_at_the_start(tmp_path):
    good, other = certificate(tmp_path / "good.pem"), certificate(tmp_path / "other.pem")
    locked = certificate(tmp_path / "locked.pem", "-passout", "pass:secret")
    for tls, cause in [
        (Tls(str(tmp_path / "none")), "--ssl-certfile .*none.*No such file"),
        (Tls(__file__), "PEM form"),
        (Tls(good, other), "--ssl-keyfile .*mismatch"),
        (Tls(locked), "encrypted"),
        (Tls(good, ca_certs=__file__), "--ssl-ca-certs"),
        (Tls(good, ciphers="none"), "--ssl-ciphers"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Certificates(tls)
