"""`/v1/responses` through the official client: what Codex sends, the store, and errors."""

import json
import random

import openai
import pydantic
import pytest

from inferd.api.dialects.responses.custom_input import CustomInput
from inferd.api.dialects.responses.store import Owner, ResponseStore, Stored
from inferd.text.calls.hermes import write_call
from inferd.text.errors import InputError
from tests.support.serving.agents import final_response, openai_client
from tests.support.serving.replies import compiler, first_masked

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR}
GOALS = {"type": "namespace", "name": "goals", "description": "Of the thread.", "tools": [WEATHER | {"name": "get"}]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}
THOUGHT = "<think>\nhm\n</think>\n\n"


@pytest.fixture
def server(scripted):
    return scripted()


@pytest.fixture
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def create(**fields):
        reply = client.responses.create(model="tiny", stream=request.param == "streamed", **fields)
        return final_response(reply) if request.param == "streamed" else reply

    return create


def dumped(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def test_what_codex_sends_is_served_and_its_calls_come_back_as_they_were_written(server, create):
    patch = '*** Begin\n+ say("é 🙂\\")\n'
    reply = THOUGHT + "Now.\n" + write_call("apply_patch", {"input": patch}) + write_call("goals.get", {"city": "Ulm"})
    server.say(reply)
    history = [
        {
            "type": "message",
            "id": "msg_1",
            "role": "developer",
            "content": [{"type": "input_text", "text": "Be good."}],
        },
        {"type": "message", "id": "msg_2", "role": "user", "content": [{"type": "input_text", "text": "Go."}]},
    ]
    fields = {
        "tools": [WEATHER, PATCH, GOALS, {"type": "web_search", "external_web_access": False}],
        **{"tool_choice": "auto", "parallel_tool_calls": True, "reasoning": {"summary": "auto"}, "store": False},
        **{"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "text": {"verbosity": "low"}},
        "extra_body": {"client_metadata": {"session_id": "s"}},
    }
    response = create(input=history, **fields)
    thought, message, custom, function = response.output
    assert (thought.content[0].text, message.content[0].text, response.status) == ("hm", "Now.", "completed")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.namespace, function.name, json.loads(function.arguments)) == ("goals", "get", {"city": "Ulm"})
    assert [tool.type for tool in response.tools] == ["function", "custom", "namespace"]
    assert all(text in server.prompt() for text in ("*** Begin", "Of the thread.")) and "web_" not in server.prompt()

    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched."},
        {"type": "function_call_output", "call_id": function.call_id, "output": [{"type": "input_text", "text": "7"}]},
    ]
    first_prompt, said = server.prompt(), dumped(response)
    del said[0]["content"]  # Some clients keep only the opaque form.
    create(input=history + said + results, **fields)
    assert server.prompt().startswith(first_prompt + reply.replace("Now.\n", "Now.") + "<|im_end|>")
    assert "Patched." in server.prompt()


def test_a_tool_that_a_search_finds_can_be_called_and_leaves_the_prompts_start_alone(server, create):
    tools, history = [SEARCH, WEATHER | {"defer_loading": True}], [{"role": "user", "content": "Go."}]
    server.say(write_call("tool_search", {"city": "any"}))
    response = create(input=history, tools=tools)
    (search,), first_prompt = response.output, server.prompt()
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"city": "any"})
    assert "weather" not in first_prompt
    history += [*dumped(response), {"type": "tool_search_output", "call_id": search.call_id, "tools": tools[1:]}]
    server.say(write_call("weather", {"city": "Ulm"}))
    assert create(input=history, tools=tools).output[0].name == "weather"
    assert server.prompt().startswith(first_prompt) and '"name": "weather"' in server.prompt()


def test_a_custom_tools_input_is_read_rightly_from_any_fragments():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(['"', "\\", "\n", "u", "d83d", "é", "🙂", "\x00", "}", " "], k=rng.randrange(12)))
        arguments, reader = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5), CustomInput()
        cuts = [0, *sorted(rng.choices(range(len(arguments)), k=rng.randrange(20))), len(arguments)]
        fragments = [reader.feed(arguments[start:end]) for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        assert "".join(fragments) + reader.rest() == text
    reader = CustomInput()
    assert reader.feed('{"patch": 1}') + reader.rest() == '{"patch": 1}'


@pytest.mark.parametrize("grammar", [GRAMMAR, GRAMMAR | {"syntax": "regex", "definition": r"^\*{3} Begin.+$"}])
def test_a_custom_tools_grammar_is_shown_as_it_was_sent_and_enforced(server, client, grammar):
    server.say("X")
    client.responses.create(model="tiny", input="Go.", tools=[PATCH | {"format": grammar}])
    assert json.dumps(grammar["definition"])[1:-1] in server.prompt() and "pattern" not in server.prompt()
    for text, is_valid in (("*** Begin é", True), ("*** Began", False), ("*** Begin", False)):
        matcher = compiler("qwen").matcher(server.engine.requests[-1].grammar, [])
        tokens = server.model.tokenizer.encode(write_call("apply_patch", {"input": text}))
        assert (first_masked(matcher, tokens) is None) == is_valid


def test_tool_choice_limits_the_calls_and_not_the_prompt(server, client):
    server.say("X")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    for choice in ("auto", "none", allowed, {"type": "custom", "name": "apply_patch"}):
        client.responses.create(model="tiny", input="Go.", tools=[WEATHER, PATCH], tool_choice=choice)
    assert len({request.prompt.tobytes() for request in server.engine.requests}) == 1
    grammars = [request.grammar.lark or "" for request in server.engine.requests]
    assert [("weather" in g, "apply_patch" in g) for g in grammars] == [(1, 1), (0, 0), (1, 0), (0, 1)]


def test_the_clients_helpers_parse_structured_output(server, client):
    class Place(pydantic.BaseModel):
        city: str

    server.say(THOUGHT + '{"city": "Ulm"}')
    assert client.responses.parse(model="tiny", input="Go.", text_format=Place).output_parsed == Place(city="Ulm")
    with client.responses.stream(model="tiny", input="Go.", text_format=Place) as stream:
        response = stream.get_final_response()
    assert response.output_parsed == Place(city="Ulm") and "city" in server.engine.requests[-1].grammar.lark
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens - 10


def spelled(logprobs):
    return b"".join(bytes(entry.bytes) for entry in logprobs).decode()


@pytest.mark.parametrize("run_tokens", [1, 3, 1000])
def test_a_message_has_the_logprobs_of_its_own_tokens_and_of_no_others(server, create, run_tokens):
    texts = ["<think> the é🙂\n\n<tool_call> is a tag", "then < END"]
    server.say(f"{THOUGHT}{texts[0]}\n{write_call('weather', {})}\n{texts[1]}<|im_start|> ENDING lost", run_tokens)
    response = create(input="Go.", tools=[WEATHER], top_logprobs=3, extra_body={"stop": ["ENDING", "tag!"]})
    _, first, _, second = response.output
    assert [first.content[0].text, second.content[0].text, response.top_logprobs] == [texts[0], texts[1] + " ", 3]
    for part in (first.content[0], second.content[0]):
        tokens = server.model.tokenizer.encode(part.text)
        assert spelled(part.logprobs) == part.text
        assert [entry.logprob for entry in part.logprobs] == [-token / 100 for token in tokens]
        for entry in part.logprobs:
            own, *others = entry.top_logprobs
            assert (own.token, own.bytes, own.logprob) == (entry.token, entry.bytes, entry.logprob)
            assert [other.logprob for other in others] == [-20, -9999]


def test_a_token_that_a_stop_string_cuts_keeps_its_logprob(server, create):
    server.say("in the city")
    response = create(input="Go.", include=["message.output_text.logprobs"], extra_body={"stop": "he c"})
    (part,) = response.output[0].content
    assert (part.text, spelled(part.logprobs), part.logprobs[0].top_logprobs) == ("in t", "in the", [])
    assert create(input="Go.", top_logprobs=0).output[0].content[0].logprobs == []
    assert server.engine.requests[-1].logprobs is None


def test_each_delta_has_the_logprobs_of_its_tokens(server, client):
    server.say(THOUGHT + "the city\n\nis warm")
    events = list(client.responses.create(model="tiny", input="Go.", tools=[WEATHER], top_logprobs=1, stream=True))
    *deltas, done = [event for event in events if event.type.startswith("response.output_text")]
    assert len(deltas) > 3 and all("".join(entry.token for entry in each.logprobs) == each.delta for each in deltas)
    assert [entry for each in deltas for entry in each.to_dict()["logprobs"]] == done.to_dict()["logprobs"]
    (part,) = final_response(events).output[1].content
    assert [(each.token, each.logprob) for each in done.logprobs] == [
        (each.token, each.logprob) for each in part.logprobs
    ]


def test_logprobs_are_stored_but_take_none_of_a_historys_room(server, client, monkeypatch):
    server.say("X" * 100)
    first = client.responses.create(model="tiny", input="Go.", top_logprobs=3)
    assert client.responses.retrieve(first.id) == first and len(first.output[0].content[0].logprobs) == 100
    monkeypatch.setattr("inferd.api.dialects.responses.request.MAX_HISTORY_BYTES", 1000)
    client.responses.create(model="tiny", input="More.", previous_response_id=first.id)
    assert "X" * 100 in server.prompt()


def test_a_stream_fails_once_the_logprobs_that_it_must_repeat_outgrow_a_reply(server, client, monkeypatch):
    monkeypatch.setattr("inferd.api.core.sending.MAX_REPLY_BYTES", 50 * 4 * 256)
    for count, status in ((50, "completed"), (51, "failed")):
        server.say(THOUGHT + "X" * count)
        *_, last = client.responses.create(model="tiny", input="Go.", top_logprobs=3, stream=True)
        assert last.response.status == status
    assert "fewer tokens or logprobs" in last.response.error.message


def test_a_stored_response_is_continued_referred_to_read_and_deleted(server, client, create):
    server.say(THOUGHT + "One.")
    first = create(input="A", instructions="Old rules.", metadata={"k": "v"})
    second = create(input="B", previous_response_id=first.id)
    create(input="C", previous_response_id=second.id, instructions="New rules.")
    chained = server.prompt()
    history = [{"role": "user", "content": "A"}, *({"type": "item_reference", "id": item.id} for item in first.output)]
    history += [{"role": "user", "content": "B"}, *dumped(second), {"role": "user", "content": "C"}]
    unstored = create(input=history, instructions="New rules.", store=False)
    assert server.prompt() == chained and chained.count("One.") == 2 and "Old rules." not in chained
    counted = client.responses.input_tokens.count(input="C", previous_response_id=second.id, instructions="New rules.")
    assert counted.input_tokens == unstored.usage.input_tokens

    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
    for gone in (first, second, unstored):
        with pytest.raises(openai.BadRequestError) as refused:
            create(input="D", previous_response_id=gone.id)
        assert (refused.value.code, refused.value.param) == ("previous_response_not_found", "previous_response_id")


def test_a_response_is_there_only_for_its_own_key_and_salt(scripted):
    server = scripted(api_keys=["one", "two"])
    server.say("A secret.")
    with openai_client(server, "one") as own, openai_client(server, "two") as other:
        kept = own.responses.create(model="tiny", input="A", extra_body={"cache_salt": "s"})
        for client, salt in [(other, "s"), (own, "t"), (own, "")]:
            for fields in ({"input": "B", "previous_response_id": kept.id}, {"input": [{"id": kept.output[0].id}]}):
                with pytest.raises(openai.BadRequestError, match="is not stored"):
                    client.responses.create(model="tiny", extra_body={"cache_salt": salt}, **fields)
            for action in (client.responses.retrieve, client.responses.delete):
                with pytest.raises(openai.NotFoundError):
                    action(kept.id, extra_query={"cache_salt": salt})
        assert own.responses.retrieve(kept.id, extra_query={"cache_salt": "s"}).output_text == "A secret."


def test_a_full_store_takes_from_the_greediest_tenant_and_from_a_chains_end():
    def stored(previous_id=None):
        return Stored(previous_id, [b"0" * 1000], [], b"{}")

    def holds(owner, id):
        try:
            return bool(store.history(owner, id))
        except InputError:
            return False

    store, modest, greedy = ResponseStore(10 * stored().size_bytes), Owner("a", ""), Owner("b", "")
    store.put(modest, "old", stored())
    for number in range(100):
        store.put(Owner("b", str(number)), "x", stored())
    assert [holds(Owner("b", str(number)), "x") for number in range(100)] == [False] * 91 + [True] * 9
    for id, previous_id in [("root", None), ("child", "root"), *((str(number), None) for number in range(8))]:
        store.put(greedy, id, stored(previous_id))
    assert (holds(modest, "old"), holds(greedy, "child"), holds(greedy, "root")) == (True, False, True)


def test_prewarming_computes_the_prompt_and_says_nothing(server, create):
    server.say("XYZ")
    response = create(input="Go.", prompt_cache_options={"prewarm": True})
    assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 0)
    assert server.engine.requests[0].max_tokens == 1


def test_an_engine_error_fails_the_stream(server, client):
    server.engine.script = [65, "it broke"]
    *_, last = client.responses.create(model="tiny", input="Go.", stream=True)
    assert last.type == "response.failed" and "it broke" in last.response.error.message
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(last.response.id)


def test_a_bad_request_names_its_field_in_this_dialect(client):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:;base64,"}]}
    broken = {"type": "json_schema", "name": "s", "schema": {"type": "nope"}, "strict": True}
    for fields, param, cause in [
        ({"input": []}, "input", "required"),
        ({"input": "word " * 5000}, "input", "maximum context length is 4096"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "maximum context length is 4096"),
        ({"input": [image]}, "input[0].content[0]", "only text"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role", "robot"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type", "compaction"),
        ({"input": [{"type": "item_reference", "id": "msg_1_²"}]}, "input[0].id", "not stored"),
        ({"tools": [WEATHER, {"type": "file_search"}]}, "tools[1].type", "file_search"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "same name"),
        ({"tools": [WEATHER | {"parameters": {"type": "nope"}, "strict": True}]}, "tools[0].parameters", "nope"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice.type", "web_search"),
        ({"text": {"format": broken}}, "text.format.schema", "nope"),
        ({"top_logprobs": 21}, "top_logprobs", "<= 20"),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            client.responses.create(**{"model": "tiny", "input": "Go."} | fields)
        assert refused.value.param == param and cause in refused.value.message
