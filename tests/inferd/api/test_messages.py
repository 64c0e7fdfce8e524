"""`/v1/messages` through the official client: what Claude Code sends, thinking, limits and errors."""

import re

import anthropic
import pydantic
import pytest

from inferd.text.calls.hermes import write_call
from tests.support.serving.agents import anthropic_client, final_message

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "input_schema": CITY}
ASK = [{"role": "user", "content": "Go."}]
THOUGHT = "<think>\nhm\n</think>\n\n"
MARK = {"cache_control": {"type": "ephemeral"}}


def text(words, **more):
    return {"type": "text", "text": words} | more


@pytest.fixture
def server(scripted):
    server = scripted()
    server.say("X")
    return server


@pytest.fixture
def client(server):
    with anthropic_client(server) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def create(**fields):
        fields = {"model": "tiny", "max_tokens": 500, "messages": ASK} | fields
        if request.param == "whole":
            return client.messages.create(**fields).model_dump(exclude_none=True)
        return final_message(client.messages.create(**fields, stream=True))

    return create


def test_what_claude_code_sends_is_served_and_its_unshown_thinking_comes_back(server, create):
    def send(messages, nonce):
        return create(
            system=[text(f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"), text("Be good.", **MARK)],
            messages=messages,
            tools=[WEATHER],
            max_tokens=32000,
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            metadata={"user_id": "someone"},
            extra_body={"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
            extra_query={"beta": "true"},
        )

    reply = "A plan.\n</think>\n\n" + write_call("weather", {"city": "Ulm"})
    server.say(reply)
    history = [*ASK, {"role": "system", "content": [text("It is Monday.", **MARK)]}]
    message = send(history, "0a1b2")
    (thought, call), first_prompt = message["content"], server.prompt()
    assert (thought["thinking"], call["input"], message["stop_reason"]) == ("", {"city": "Ulm"}, "tool_use")
    assert server.engine.requests[0].max_tokens == 4096 - len(server.engine.requests[0].prompt)
    assert "billing" not in first_prompt and "It is Monday." in first_prompt

    result = {"type": "tool_result", "tool_use_id": call["id"], "content": [text("No such city.")], "is_error": True}
    history += [
        {"role": "assistant", "content": message["content"]},
        {"role": "user", "content": [text("Hm?"), result]},
    ]
    send(history, "99fe3")
    assert server.prompt().startswith(first_prompt + reply)
    assert re.search("The call failed.\nNo such city.*Hm", server.prompt(), re.DOTALL)


def test_a_deferred_tool_can_be_called_once_it_is_loaded_and_leaves_the_prompts_start_alone(server, create):
    tools = [{"name": "search", "input_schema": CITY}, WEATHER | {"defer_loading": True}]
    use = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    loaded = [*ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": [found]}]
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER | {"name": "tides"}}}
    prompts = []
    for messages in (ASK, loaded, [*loaded, {"role": "system", "content": [removal, addition]}]):
        create(messages=messages, tools=tools)
        prompts.append(server.prompt())
    grammars = [request.grammar.lark for request in server.engine.requests]
    assert [("weather" in g, "tides" in g) for g in grammars] == [(0, 0), (1, 0), (0, 1)]
    assert [('"weather"' in p, '"tides"' in p) for p in prompts] == [(0, 0), (1, 0), (1, 1)]
    assert prompts[1].startswith(prompts[0]) and prompts[2].startswith(prompts[0])


def test_the_clients_helpers_accumulate_and_parse(server, client):
    class Place(pydantic.BaseModel):
        city: str

    fields = {"model": "tiny", "max_tokens": 500, "messages": ASK}
    server.say(THOUGHT + "Now.\n" + write_call("weather", {"city": "Köln"}))
    with client.messages.stream(**fields, tools=[WEATHER]) as stream:
        message = stream.get_final_message()
    thought, said, call = message.content
    assert (thought.thinking, said.text, call.input) == ("hm", "Now.", {"city": "Köln"}) and thought.signature
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens - 10
    server.say('{"city": "Ulm"}')
    assert client.messages.parse(**fields, output_format=Place).parsed_output == Place(city="Ulm")
    assert "city" in server.engine.requests[-1].grammar.lark


def test_the_tool_runner_finishes_a_task_with_its_defaults(server, client):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        server.say("Done.")
        return f"Warm in {city}."

    server.say(THOUGHT + write_call("weather", {"city": "Ulm"}))
    runner = client.beta.messages.tool_runner(model="tiny", max_tokens=500, messages=ASK, tools=[weather])
    assert runner.until_done().content[0].text == "Done."
    assert re.search("Go.*hm.*Warm in Ulm", server.prompt(), re.DOTALL)


def test_each_way_to_stop_has_its_reason(server, create):
    server.say("XYZ-Q")
    for fields, expected in [
        ({}, ("end_turn", None, "XYZ-Q")),
        ({"stop_sequences": ["Z-"]}, ("stop_sequence", "Z-", "XY")),
        ({"max_tokens": 1}, ("max_tokens", None, "X")),
        ({"max_tokens": 0}, ("max_tokens", None, "")),
    ]:
        message = create(**fields)
        said = "".join(block["text"] for block in message["content"])
        assert (message["stop_reason"], message.get("stop_sequence"), said) == expected


def test_a_last_message_of_the_assistant_is_continued(server, create):
    create(messages=[*ASK, {"role": "assistant", "content": "It is"}])
    assert server.prompt().endswith("Go.<|im_end|>\n<|im_start|>assistant\nIt is")


def test_thinking_is_switched_and_cleared(server, client):
    def prompt(messages=ASK, **fields):
        client.beta.messages.create(model="tiny", max_tokens=9, messages=messages, **fields)
        return server.prompt()

    assert prompt(thinking={"type": "enabled", "budget_tokens": 1024}).endswith("<think>\n")
    assert prompt(thinking={"type": "disabled"}, output_config={"effort": "high"}) == prompt()
    history = []
    for word in ("first", "second", "third"):
        thought = {"type": "thinking", "thinking": word, "signature": "another server's"}
        history += [*ASK, {"role": "assistant", "content": [thought, text("So.")]}]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}}
    cleared = prompt(history + ASK, context_management={"edits": [edit]})
    assert [word in cleared for word in ("first", "second", "third")] == [False, True, True]
    reminder = {"role": "system", "content": "Mind the gap.", "clear_at": "next_user_message"}
    assert "gap" in prompt([*ASK, reminder]) and "gap" not in prompt([*ASK, reminder, *history[1:3]])


def test_counting_gives_the_prompts_length_also_beyond_the_context(server, client, create):
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "7"},
    }
    fields = {"system": "Be good.", "tools": [WEATHER], "messages": [{"role": "user", "content": [document]}]}
    usage = create(**fields)["usage"]
    assert "Notes\n7" in server.prompt() and usage["cache_read_input_tokens"] == 1
    assert client.messages.count_tokens(model="tiny", **fields).input_tokens == usage["input_tokens"] + 1

    long = [{"role": "user", "content": "X" * 5000}]
    count = client.messages.count_tokens(model="tiny", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refused:
        create(messages=long)
    assert refused.value.body["error"]["message"] == f"prompt is too long: {count} tokens > 4095 maximum"


def test_errors_have_anthropics_shape(scripted):
    server = scripted(api_keys=["one"])
    server.engine.script = [65, "it broke"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for key, fields, status, kind, cause in [
        ("two", {}, 401, "authentication_error", "API key"),
        ("one", {"model": "other"}, 404, "not_found_error", "'tiny'"),
        ("one", {"messages": [{"role": "user", "content": [image]}]}, 400, "invalid_request_error", "content[0]"),
        ("one", {"tools": [{"type": "web_search_20250305", "name": "w"}]}, 400, "invalid_request_error", "web_search"),
        ("one", {"tool_choice": {"type": "tool", "name": "g"}}, 400, "invalid_request_error", "'g'"),
        ("one", {}, 500, "api_error", "it broke"),
        ("one", {"stream": True}, 200, "api_error", "it broke"),
    ]:
        with anthropic_client(server, key) as client, pytest.raises(anthropic.APIStatusError) as refused:
            list(client.messages.create(**{"model": "tiny", "max_tokens": 9, "messages": ASK} | fields))
        error = anthropic.types.ErrorResponse.model_validate(refused.value.body).error
        assert (refused.value.status_code, error.type) == (status, kind) and cause in error.message
