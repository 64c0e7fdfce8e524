"""Whatever is done to a request, it is served or refused in its dialect's words. It is never the server's fault."""

import contextlib
import copy
import json
import random

import pytest

from inferd.api.decoding import decode_body
from inferd.api.dialects.chat.request import ChatBody, read_chat
from inferd.api.dialects.messages.body import MessagesBody
from inferd.api.dialects.messages.request import read_messages
from inferd.api.dialects.responses.body import ResponsesBody
from inferd.api.dialects.responses.request import read_response
from inferd.api.dialects.responses.store import Owner, ResponseStore
from inferd.text.calls.hermes import write_call
from inferd.text.errors import InputError

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
MARK = {"cache_control": {"type": "ephemeral"}}
TEXT = {"type": "text", "text": "x-anthropic-billing-header: a=b;\nA"} | MARK
OPTIONS = {"model": "tiny", "stream": True, "stop": ["Q"], "priority": 1, "documents": [{}], "enable_thinking": False}

FUNCTION = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": SCHEMA}}
CHAT = OPTIONS | {
    "messages": [
        {"role": "system", "content": [TEXT, {"type": "refusal", "refusal": "B"}]},
        {"role": "user", "content": "C", "name": "n"},
        {
            "role": "assistant",
            "reasoning": "D",
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "E"},
    ],
    "tools": [FUNCTION],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FUNCTION]}},
    "stream_options": {"include_usage": True},
    "max_completion_tokens": 99,
}

FLAT = {"type": "function", "name": "f", "description": "F.", "parameters": SCHEMA, "defer_loading": False}
RESPONSES = OPTIONS | {
    "instructions": "A",
    "input": [
        {"type": "message", "role": "developer", "content": [TEXT]},
        {"role": "user", "content": "C"},
        {"type": "reasoning", "summary": [{"text": "D"}], "content": [], "encrypted_content": "inferd.1:RA=="},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "E"},
        {"type": "tool_search_call", "call_id": "3", "arguments": {}},
        {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "F"},
        {"type": "tool_search_output", "call_id": "3", "tools": [FLAT | {"name": "g"}]},
        {"type": "additional_tools", "role": "developer", "tools": [FLAT]},
    ],
    "tools": [
        FLAT,
        {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}},
        {"type": "namespace", "name": "n", "description": "N.", "tools": [FLAT]},
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
        {"type": "web_search"},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "text"}, "verbosity": "low"},
    **{"reasoning": {"effort": "low"}, "include": ["reasoning.encrypted_content"], "previous_response_id": None},
    **{"metadata": {"a": "b"}, "max_output_tokens": 99, "store": True, "prompt_cache_options": {"prewarm": False}},
}

TOOL = {"name": "f", "description": "F.", "input_schema": SCHEMA, "input_examples": [{"a": "b"}]} | MARK
RESULTS = [
    {"type": "tool_reference", "tool_name": "g"},
    {"type": "document", "title": "T", "source": {"type": "content", "content": [TEXT]}},
    {"type": "search_result", "source": "S", "content": [TEXT]},
]
CHANGES = [
    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "g"}},
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL | {"name": "h"}}},
]
SAID = [
    {"type": "thinking", "thinking": "", "signature": "inferd.1:RA=="},
    {"type": "redacted_thinking", "data": "x"},
    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}},
]
MESSAGES = OPTIONS | {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "C"},
        {"role": "assistant", "content": SAID},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": RESULTS, "is_error": True}],
        },
        {"role": "system", "content": CHANGES, "clear_at": "never", "output_config": {"effort": "low"}},
        {"role": "assistant", "content": ""},
    ],
    "tools": [TOOL, TOOL | {"name": "g", "defer_loading": True}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 50, "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_1", "keep": {"type": "thinking_turns", "value": 1}}]},
    **{"max_tokens": 99, "stop_sequences": ["Q"], "output_config": {"effort": "low"}},
}

DIALECTS = {
    "/v1/chat/completions": (CHAT, ChatBody, read_chat),
    "/v1/responses": (RESPONSES, ResponsesBody, lambda body: read_response(body, Owner("", ""), ResponseStore())),
    "/v1/messages": (MESSAGES, MessagesBody, read_messages),
}
ABSENT = object()
ODD = [
    ABSENT,
    None,
    True,
    -1,
    0,
    1.5,
    2**70,
    "",
    "x",
    "\x00é",
    "inferd.1:/w==",
    "inferd.1:é",
    [],
    [[]],
    [{}],
    [None],
    {},
]


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key), value[key]
        yield from places(value[key], (*path, key))


def changed(body, path, value):
    """Only the containers along the path are copied."""
    body, key = copy.copy(body), path[0]
    if len(path) > 1:
        body[key] = changed(body[key], path[1:], value)
    elif value is ABSENT:
        del body[key]
    else:
        body[key] = value
    return body


@pytest.mark.parametrize("path", DIALECTS)
def test_every_odd_value_in_every_place_is_read_or_refused(path):
    full, kind, read = DIALECTS[path]
    types, read_count = sorted({value for place, value in places(full) if place[-1] in ("type", "role")}), 0
    for place, _ in places(full):
        for value in ODD + (types if place[-1] in ("type", "role") else []):
            with contextlib.suppress(InputError):
                read(decode_body(json.dumps(changed(full, place, value)).encode(), kind))
                read_count += 1
    assert read_count > 200


@pytest.mark.parametrize("path", DIALECTS)
def test_requests_with_swapped_parts_and_broken_bytes_are_served_or_refused(scripted, path):
    server, rng, full, statuses = scripted(), random.Random(path), DIALECTS[path][0], []
    server.say("<think>\nA\n</think>\n\nB" + write_call("f", {"a": "b"}))
    assert server.request(path, full)[0] == 200
    parts = [value for _, value in places(full)]
    for _ in range(200):
        body = full
        for _ in range(rng.randint(1, 2)):
            body = changed(body, rng.choice(list(places(body)))[0], rng.choice(rng.choice([ODD, parts])))
        data = bytearray(json.dumps(body).encode())
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] = rng.randrange(256)
        status, reply = server.request(path, bytes(data))
        assert status in (200, 400, 404), (data, reply)
        if status != 200:
            assert ("type" in json.loads(reply)) == (path == "/v1/messages") and json.loads(reply)["error"]["message"]
        statuses.append(status)
    assert statuses.count(200) > 20 < statuses.count(400)
