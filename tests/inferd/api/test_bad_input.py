import copy
import http.client
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.api.gate.exchange import MAX_BODY_BYTES
from tests.support.serving.scripted import InProcessServer, ScriptedEngine, text_model
from tests.support.serving.vocabularies import TOOL_TEMPLATE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [{"role": "user", "content": "hi"}]}
DEEP = b"[" * 100_000 + b"]" * 100_000


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def tool(parameters, **more):
    return ASK | {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters} | more}]}


def schema(value):
    return ASK | {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": value, "strict": True}}
    }


def called(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


LINKS = {str(n): {"properties": {"next": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(2000)} | {"2000": {}}
PATTERNS = [{"type": "string", "pattern": str(n)} for n in range(250)]
BAD = [
    (CHAT, tool({"$ref": "#/$defs/0", "$defs": LINKS}, strict=True), "tools[0].function.parameters", "too complex"),
    (CHAT, schema({"allOf": PATTERNS}), "response_format.json_schema.schema", "too complex"),
    (CHAT, b"", None, "truncated"),
    (CHAT, b"[]", None, "Expected `object`"),
    (CHAT, b'{"messages": [{"role": user}]}', None, "invalid character (byte 23)"),
    (CHAT, b'{"messages": [{"content": "\xff"}]}', None, "UTF-8"),
    (CHAT, b'{"metadata": ' + DEEP + b"}", None, "nested"),
    (COMPLETIONS, b'{"prompt": ' + DEEP + b"}", None, "nested"),
    (CHAT, ASK | {"chat_template_kwargs": nested(70)}, "chat_template_kwargs", "nested"),
    (CHAT, tool(nested(70)), "tools", "nested"),
    (CHAT, schema(nested(70)), "response_format.json_schema.schema", "nested"),
    (CHAT, said("a \ud800 and more text"), None, "surrogate"),
    (CHAT, said("\ud800"), None, "surrogate"),
    (CHAT, said("\udc00"), None, "surrogate"),
    (COMPLETIONS, {"prompt": "\ud800"}, None, "escape (byte 18)"),
    (CHAT, {}, "messages", "required"),
    (CHAT, {"messages": []}, "messages", "length >= 1"),
    (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role", "robot"),
    (CHAT, said(None), "messages[0].content", "required"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "data:;base64,"}}]), "messages[0].content[0]", "only text"),
    (CHAT, said([{"type": "input_audio", "input_audio": {}}]), "messages[0].content[0]", "'input_audio'"),
    (CHAT, ASK | {"modalities": ["text", "audio"]}, "modalities", "text-only"),
    (CHAT, ASK | {"audio": {"voice": "x"}}, "audio", "text-only"),
    (CHAT, said("word " * 200_000), "messages", "maximum context length is 4096"),
    (CHAT, called("[" * 500_001), "messages", "brackets"),
    (CHAT, ASK | {"chat_template_kwargs": {"fail": "no system message"}}, "messages", "no system message"),
    (CHAT, ASK | {"max_tokens": 20.5}, "max_tokens", "got `float`"),
    (CHAT, ASK | {"temperature": "nan"}, "temperature", ">= 0"),
    (CHAT, ASK | {"logit_bias": {"1": "nan"}}, "logit_bias[...]", "float"),
    (CHAT, ASK | {"temperature": -1}, "temperature", ">= 0"),
    (CHAT, ASK | {"top_logprobs": 21, "logprobs": True}, "top_logprobs", "<= 20"),
    (CHAT, ASK | {"top_logprobs": 2}, "top_logprobs", "logprobs must be true"),
    (CHAT, ASK | {"logit_bias": {"400": 1}}, "logit_bias", "0 to 399"),
    (CHAT, ASK | {"logit_bias": {"a": 1}}, "logit_bias", "int"),
    (CHAT, ASK | {"stop_token_ids": [-1]}, "stop_token_ids", "0 to 399"),
    (CHAT, ASK | {"stop_token_ids": list(range(32))}, "stop_token_ids", "at most 32"),
    (CHAT, ASK | {"seed": 2**64}, "seed", ""),
    (CHAT, ASK | {"max_tokens": 0}, "max_tokens", "at least 1"),
    (CHAT, ASK | {"max_tokens": 2, "min_tokens": 3}, "min_tokens", "exceed"),
    (CHAT, ASK | {"guided_json": {"type": "object"}}, "guided_json", "does not support"),
    (CHAT, ASK | {"tool_choice": "required"}, "tool_choice", "no tools"),
    (CHAT, tool({}) | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "'g'"),
    (CHAT, tool({}, name="f>\n"), "tools[0].function.name", "regex"),
    (CHAT, ASK | {"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
    (CHAT, tool({"type": "nope"}, strict=True), "tools[0].function.parameters", "nope"),
    (CHAT, tool({"type": "string"}, strict=True), "tools[0].function.parameters", "object"),
    (CHAT, schema({"type": "nope"}), "response_format.json_schema.schema", "nope"),
    (CHAT, schema({"$ref": "#/missing"}), "response_format.json_schema.schema", "missing"),
    (CHAT, schema({"type": "array", "uniqueItems": True}), "response_format.json_schema.schema", "uniqueItems"),
    (CHAT, ASK | {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
    (COMPLETIONS, {"prompt": [1, 400]}, "prompt[1]", "<= 399"),
    (COMPLETIONS, {"prompt": [[1], [-1]]}, "prompt[1][0]", ">= 0"),
    (COMPLETIONS, {"prompt": [1, 2**32 + 1]}, "prompt[1]", "<= 399"),
    (COMPLETIONS, {"prompt": [1, 2**64 + 1]}, "prompt[1]", "int"),
    (COMPLETIONS, {"prompt": [1, 2.5]}, "prompt[1]", "int"),
    (COMPLETIONS, b'{"prompt": [1, 2,]}', None, "malformed"),
    (COMPLETIONS, b'{"prompt": [ ]}', "prompt", "empty"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]", "int"),
    (COMPLETIONS, {"prompt": None}, "prompt", "str"),
    (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": [1] * 4096}, "prompt", "maximum context length is 4096"),
    (COMPLETIONS, {"prompt": [1] * 4000, "max_tokens": 97}, "max_tokens", "4000 for the prompt and 97"),
    (COMPLETIONS, {"prompt": [1] * 4000, "n": 128, "echo": True, "logprobs": 20}, "prompt", "may repeat at most"),
    ("/tokenize", {"prompt": "a" * 5_000_000}, "prompt", "tokens are counted"),
    ("/tokenize", {}, "messages", "required"),
    ("/detokenize", {"tokens": [2**40]}, "tokens", "outside the vocabulary"),
]


@pytest.fixture(scope="module")
def server(loop, tmp_path_factory):
    template = "{% if fail %}{{ raise_exception(fail) }}{% endif %}" + TOOL_TEMPLATE
    model = text_model(tmp_path_factory.mktemp("model"), "qwen", template, tool_call_parser="qwen3_coder")
    with InProcessServer(loop, ScriptedEngine(), model) as server:
        server.say("X")
        yield server


@pytest.mark.parametrize(("path", "body", "field", "cause"), BAD, ids=[f"{case[2]}-{case[3]}" for case in BAD])
def test_a_bad_request_gets_a_400_that_names_the_field(server, path, body, field, cause):
    status, data = server.request(path, body)
    error = json.loads(data)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert cause in error["message"] and len(error["message"]) < 600


def test_an_unknown_model_route_or_method_gets_its_own_status(server):
    cases = [
        (CHAT, ASK | {"model": "other"}, 404),
        ("/v1/models/%ff", None, 404),
        ("/v2", None, 404),
        (CHAT, None, 405),
    ]
    for path, body, expected in cases:
        status, data = server.request(path, body)
        assert status == expected and json.loads(data)["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", CHAT, headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    response = connection.getresponse()
    assert response.status == 413 and str(MAX_BODY_BYTES).encode() in response.read()
    connection.close()


def test_a_loose_schema_does_not_stop_a_chat_that_may_not_call_it(server):
    assert server.request(CHAT, tool({"properties": {"a": {"type": "int"}}}))[0] == 200


PROPERTIES = {
    "a": {"type": ["string", "null"], "maxLength": 3},
    "b": {"anyOf": [{"enum": ["x"]}, {"$ref": "#/$defs/c"}]},
    "d": {"type": "array", "items": {"type": "string", "minLength": 1}, "minItems": 1, "maxItems": 2},
}
FULL = tool({"type": "object", "properties": PROPERTIES, "required": ["a"], "$defs": {"c": {"type": "object"}}}) | {
    "messages": [*called("{}")["messages"], *said([{"type": "text", "text": "a"}])["messages"]],
    "response_format": schema({"type": "object"})["response_format"],
    **{"tool_choice": "auto", "stop": ["a"], "logit_bias": {"1": 1}, "n": 1, "max_tokens": 2, "top_k": 1},
}
ODD = [
    None,
    True,
    False,
    -1,
    0,
    1.5,
    1e300,
    2**70,
    "",
    "x",
    "#",
    "object",
    "\x00\x7f",
    [],
    [[]],
    [None],
    ["a", "a"],
    {},
    {"a": {}},
]


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


@pytest.mark.parametrize("syntax", ["hermes", "qwen3_coder", "gemma4"])
def test_no_value_in_any_place_is_a_server_error(scripted, syntax):
    server = scripted(tool_call_parser=syntax)
    server.say("X")

    @settings(derandomize=True, deadline=None, max_examples=200, database=None)
    @given(st.sampled_from(list(places(FULL))[1:]), st.sampled_from(ODD))
    def check(path, value):
        body = node = copy.deepcopy(FULL)
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
        assert server.request(CHAT, body)[0] in (200, 400)

    check()
