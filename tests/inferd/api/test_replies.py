"""What the routes make of an engine's tokens, and what they ask of it."""

import http.client
import json

import pytest

from inferd.engine.messages import Sampling
from tests.support.serving.server import wait_for
from tests.support.serving.vocabularies import PLAIN_TEMPLATE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = [{"role": "user", "content": "hi"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALLS = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>Köln<|"|>}<tool_call|>',
}


def both_ways(server, body):
    """A chat's reasoning, content, calls and finish reason, which streaming must not change."""

    def summary(messages, choices):
        reasoning, content = ("".join(m.get(key) or "" for m in messages) for key in ("reasoning_content", "content"))
        calls = []
        for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            name, before = (call["name"], "") if "name" in call else calls.pop()
            calls.append((name, before + call["arguments"]))
        (finish,) = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
        return (
            reasoning,
            content,
            [(name, text if finish == "length" else json.loads(text)) for name, text in calls],
            finish,
        )

    whole = server.post(CHAT, body)["choices"]
    streamed = [chunk["choices"][0] for chunk in server.stream(CHAT, body)]
    assert summary([choice["delta"] for choice in streamed], streamed) == summary([whole[0]["message"]], whole)
    return summary([whole[0]["message"]], whole)


def server_for(scripted, syntax):
    if syntax == "gemma4":
        return scripted(
            "gemma", tool_call_parser=syntax, reasoning_parser=syntax
        ), "<|channel>thought\nhm 🙂\n<channel|>"
    return scripted(tool_call_parser=syntax), "<think>\nhm 🙂\n</think>\n\n"


@pytest.mark.parametrize("syntax", CALLS)
def test_streamed_and_whole_replies_agree_however_the_tokens_arrive(scripted, syntax):
    server, thought = server_for(scripted, syntax)
    for run_tokens in (1, 2, 3, 5, 1000):
        server.say(f"{thought}One moment.\n{CALLS[syntax] * 2}", run_tokens)
        calls = [("weather", {"city": "Köln"})] * 2
        assert both_ways(server, {"messages": ASK, "tools": TOOLS}) == ("hm 🙂", "One moment.", calls, "tool_calls")


@pytest.mark.parametrize("syntax", CALLS)
def test_a_cut_off_call_is_never_reported_as_complete(scripted, syntax):
    server, _ = server_for(scripted, syntax)
    server.say(CALLS[syntax], run_tokens=16)
    for max_tokens in range(1, len(server.engine.script) - 1):
        _, _, calls, finish = both_ways(server, {"messages": ASK, "tools": TOOLS, "max_tokens": max_tokens})
        assert finish == "length" and all('{"city": "Köln"}'.startswith(text.rstrip("\ufffd")) for _, text in calls)
    server.say(CALLS[syntax] + CALLS[syntax].partition("Köln")[0])
    assert both_ways(server, {"messages": ASK, "tools": TOOLS})[3] == "length"


def test_a_prompt_that_opens_reasoning_starts_the_reply_within_it(scripted):
    server = scripted()
    server.say("so\n</think>\n\nYes<|im_start|>")
    assert both_ways(server, {"messages": ASK, "chat_template_kwargs": {"enable_thinking": True}})[:2] == ("so", "Yes")
    assert (
        both_ways(server, {"messages": ASK, "reasoning_effort": "low", "skip_special_tokens": False})[1]
        == "Yes<|im_start|>"
    )


@pytest.mark.parametrize("run_tokens", [1, 2, 4, 7])
def test_a_stop_string_ends_the_reply_at_its_own_token(scripted, run_tokens):
    server = scripted()
    server.say("XY-Z-QQQQQQQQQQQQ", run_tokens)
    body = {"prompt": "a", "stop": ["", "-Q", "QQ"], "logprobs": 0, "return_token_ids": True, "max_tokens": 99}
    reply = server.post(COMPLETIONS, body)
    choice = reply["choices"][0]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("XY-Z", "stop", "-Q")
    assert reply["usage"]["completion_tokens"] == len(choice["token_ids"]) == len(choice["logprobs"]["tokens"]) == 6
    assert list(server.engine.kept.values()) == [6]
    assert "".join(chunk["choices"][0]["text"] for chunk in server.stream(COMPLETIONS, body)) == "XY-Z"
    for more, text in [
        ({"include_stop_str_in_output": True}, "XY-Z-Q"),
        ({"max_tokens": 5}, "XY-Z-"),
        ({"min_tokens": 8}, "XY-Z-QQ"),
    ]:
        assert server.post(COMPLETIONS, body | more)["choices"][0]["text"] == text


@pytest.mark.parametrize("syntax", CALLS)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning_or_a_call(scripted, syntax):
    server, thought = server_for(scripted, syntax)
    server.say(f"{thought}Three trays.\nMore", run_tokens=3)
    assert both_ways(server, {"messages": ASK, "stop": ["\n", "hm"]}) == ("hm 🙂", "Three trays.", [], "stop")
    server.say(f"{thought}In K{CALLS[syntax]}")
    expected = ("hm 🙂", "In K", [("weather", {"city": "Köln"})], "tool_calls")
    assert both_ways(server, {"messages": ASK, "tools": TOOLS, "stop": ["Köln"]}) == expected


def test_a_whole_number_may_be_written_as_a_float(scripted):
    server = scripted()
    server.say("X")
    server.post(COMPLETIONS, {"prompt": [1.0, 2], "max_tokens": 20.0, "n": 1.0, "seed": 1e3, "top_k": 5.0})
    (request,) = server.engine.requests
    assert repr((list(request.prompt), request.max_tokens, request.sampling.seed)) == "([1, 2], 20, 1000)"


def test_several_prompts_and_choices_are_numbered_and_counted(scripted):
    server = scripted()
    server.say("XY")
    body = {"prompt": [[1, 2, 3], [4] * 300], "n": 2, "seed": 2**63 - 1, "stream_options": {"include_usage": True}}
    reply = server.post(COMPLETIONS, body)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == [(i, "XY") for i in range(4)]
    details = {"cached_tokens": 2, "cached_tokens_by_tier": {"ram": 2}}
    usage = {"prompt_tokens": 303, "completion_tokens": 12, "total_tokens": 315, "prompt_tokens_details": details}
    *chunks, last = server.stream(COMPLETIONS, body)
    assert reply["usage"] == last["usage"] == usage
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert {request.sampling.seed for request in server.engine.requests} == {2**63 - 1, -(2**63)}


def test_echo_scores_the_prompt(scripted):
    server = scripted()
    server.say("Z")
    ids = server.model.tokenizer.encode("X theZ")
    body = {"prompt": "X the", "echo": True, "logprobs": 3, "max_tokens": 1}
    choice = server.post(COMPLETIONS, body)["choices"][0]
    scores = choice["logprobs"]
    assert (choice["text"], scores["tokens"], scores["text_offset"]) == ("X theZ", ["X", " the", "Z"], [0, 1, 5])
    assert scores["token_logprobs"] == [None, -ids[1] / 100, -ids[2] / 100]
    assert scores["top_logprobs"][0] is None and list(scores["top_logprobs"][2].values()) == [-ids[2] / 100, -20, -9999]
    alone = server.post(COMPLETIONS, body | {"max_tokens": 0, "prompt": ids[:2]})
    assert (alone["choices"][0]["logprobs"]["tokens"], alone["usage"]["completion_tokens"]) == (["X", " the"], 0)


def test_chat_logprobs_carry_the_bytes_of_split_characters(scripted):
    server = scripted()
    server.say("é")
    scores = server.chat(ASK, 2, logprobs=True, top_logprobs=2).choice["logprobs"]["content"]
    assert [entry["bytes"] for entry in scores] == [[0xC3], [0xA9]]
    assert [len(entry["top_logprobs"]) for entry in scores] == [2, 2]


def test_the_checkpoints_defaults_apply_where_a_request_is_silent(scripted):
    server = scripted(generation={"temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": [7, 9999]})
    server.say("X")
    server.post(CHAT, {"messages": ASK, "temperature": None, "user": "someone"})
    fields = {"temperature": 1, "top_k": -1, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1}
    more = {
        "logit_bias": {"5": -1e9},
        "max_completion_tokens": 1,
        "max_tokens": 9,
        "ignore_eos": True,
        "cache_salt": "s",
    }
    server.post(CHAT, {"messages": ASK, **fields, **more})
    silent, explicit = server.engine.requests
    added = server.model.tokenizer.added_ids
    assert silent.sampling == Sampling(temperature=0.6, top_k=20, top_p=0.95)
    assert silent.stop_token_ids == [7, added["<|endoftext|>"], added["<|im_end|>"]]
    assert silent.max_tokens == 4096 - len(silent.prompt) and silent.grammar is None
    assert explicit.sampling == Sampling(**fields | {"top_k": 0}, logit_bias={5: -100})
    assert (explicit.max_tokens, explicit.stop_token_ids, explicit.cache_salt) == (1, [], "s")


def test_messages_reach_the_template_in_its_own_terms(scripted):
    server = scripted()
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Rome"}'}}
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": [{"type": "text", "text": "B"}, {"type": "text", "text": "C"}]},
        {"role": "assistant", "content": None, "reasoning": "D", "tool_calls": [call]},
    ]
    tokenized = server.post("/tokenize", {"messages": messages})
    assert server.post("/detokenize", {"tokens": tokenized["tokens"]})["prompt"] == (
        "<|im_start|>system\nA\n\nB\nC<|im_end|>\n<|im_start|>assistant\n<think>\nD\n</think>\n\n<tool_call>\n"
        '{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call><|im_end|>\n<|im_start|>assistant\n'
    )
    server.say("X")
    assert server.chat(messages).body["prompt_token_ids"] == tokenized["tokens"]
    assert server.post("/tokenize", {"prompt": " the", "return_token_strs": True})["token_strs"] == ["Ġthe"]


def test_a_template_without_tools_is_told_of_them_only_when_a_call_is_forced(scripted):
    server = scripted("plain", PLAIN_TEMPLATE)
    server.say(CALLS["hermes"])
    assert both_ways(server, {"messages": ASK, "tools": TOOLS})[1:] == (CALLS["hermes"], [], "stop")
    assert both_ways(server, {"messages": ASK, "tools": TOOLS, "tool_choice": "required"})[3] == "tool_calls"
    prompts = [server.model.tokenizer.decode(list(request.prompt)) for request in server.engine.requests]
    assert ["weather" in prompt for prompt in prompts] == [False, False, True, True]


def test_without_a_tokenizer_ids_go_in_and_out(scripted):
    server = scripted(None)
    server.engine.script = [5, 6]
    choice = server.post(COMPLETIONS, {"prompt": [1], "max_tokens": 2, "logprobs": 1})["choices"][0]
    assert (choice["token_ids"], choice["logprobs"]["tokens"]) == ([5, 6], ["token_id:5", "token_id:6"])
    for path, body in [
        (COMPLETIONS, {"prompt": "a"}),
        (COMPLETIONS, {"prompt": [1], "stop": "a"}),
        (CHAT, {"messages": ASK}),
    ]:
        status, data = server.request(path, body)
        assert status == 400 and b"--skip-tokenizer-init" in data


def test_a_full_queue_answers_429_until_clients_leave(scripted, monkeypatch):
    monkeypatch.setattr("inferd.api.settings.DEFAULT_MAX_QUEUED", 4)
    server = scripted()
    server.engine.script = [5, None]
    streams = [server.stream(COMPLETIONS, {"prompt": [1], "n": n}) for n in (1, 3, 4)]
    for stream in streams:
        next(stream)
    status, data = server.request(COMPLETIONS, {"prompt": [1]})
    assert (status, json.loads(data)["error"]["type"]) == (429, "rate_limit_error")
    for stream in streams:
        stream.close()
    wait_for(lambda: not server.engine.running)
    assert len(server.complete([1], 1, n=8).body["choices"]) == 8
    assert server.metric("inferd_requests_finished_total", reason="abort") == 8
    assert server.metric("inferd_http_errors_total", status="429") == 1


def test_a_client_that_leaves_before_a_whole_reply_cancels_it(scripted):
    server = scripted()
    server.engine.script = [None]
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", COMPLETIONS, b'{"prompt": [1]}')
    wait_for(lambda: server.engine.running)
    connection.close()
    wait_for(lambda: not server.engine.running)


def test_an_engine_error_is_a_500_or_the_streams_last_event(scripted):
    server = scripted()
    server.engine.script = [5, "it broke"]
    status, data = server.request(COMPLETIONS, {"prompt": [1], "n": 2})
    assert status == 500 and b"it broke" in data
    assert "it broke" in list(server.stream(COMPLETIONS, {"prompt": [1]}))[-1]["error"]["message"]
    server.engine.script = ["it broke"]
    assert server.request(COMPLETIONS, {"prompt": [1], "stream": True})[0] == 500


def test_the_api_key_guards_every_route_but_health(scripted):
    server = scripted(api_keys=["one", "two"])
    assert server.request("/health")[0] == 200
    posts = [CHAT, COMPLETIONS, "/tokenize", "/detokenize", "/reset_prefix_cache"]
    for path in ["/v1/models", "/v1/models/tiny", "/metrics", "/other", "/health/", *posts]:
        for headers in ({}, {"Authorization": "Bearer on"}, {"Authorization": "one"}, {"Authorization": "Bearer \xff"}):
            assert server.request(path, {} if path in posts else None, headers)[0] == 401
    status, data = server.request("/v1/models/org/alias", None, {"Authorization": "Bearer two"})
    assert (status, json.loads(data)["id"]) == (200, "org/alias")


def test_metrics_have_the_servers_timings_and_the_engines_counters(scripted):
    server = scripted()
    server.say("XYZ", run_tokens=2)
    server.post(COMPLETIONS, {"prompt": [1, 2]})
    assert server.metric("inferd_time_to_first_token_seconds_count") == 1
    assert server.metric("inferd_inter_token_latency_seconds_count") == 2
    assert server.metric("inferd_generation_tokens_total") == 4
    assert server.metric("inferd_cached_tokens_total", tier="ram") == 64
    assert server.metric("inferd_lookup_stops_total", reason="no_snapshot") == 2
    assert server.metric("inferd_accepted_draft_tokens_total") == 5


@pytest.mark.parametrize("ids", [b"[0,399,7]", b"[ 0 ,\n\t399,\r\n 7 ]"])
def test_token_ids_are_read_with_any_spacing(scripted, ids):
    server = scripted()
    server.say("X")
    choice = server.post(COMPLETIONS, b'{"return_token_ids": true, "prompt": ' + ids + b"}")["choices"][0]
    assert choice["prompt_token_ids"] == [0, 399, 7]
