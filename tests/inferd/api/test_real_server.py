"""One real server on a tiny hybrid model with MTP. Its weights are random, so only the grammar makes replies valid."""

import asyncio
import contextlib
import copy
import functools
import json
import os
import random
import signal
import socket
from pathlib import Path

import aiohttp
import openai
import pytest
from click.testing import CliRunner

from inferd.cli import main
from tests.support.serving.agents import AGENTS, MessagesAgent
from tests.support.serving.server import Kvd, Server, wait_for
from tests.support.serving.vocabularies import TOOL_TEMPLATE, VOCAB_SIZE, pretrained, write_hybrid_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the official client says of /v1/completions.

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "the weather"}]}
PROPERTIES = {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "tides")]
# A reply may only mention `<tool_call>`. This text makes a call of it, and a random model would never spell it out.
CALL_START = "\n<function"


@functools.cache
def tokenizer():
    extended = copy.deepcopy(pretrained("qwen"))
    extended.add_tokens([CALL_START])
    return extended


def token(text):
    return str(tokenizer().convert_tokens_to_ids(text))


def valid(text):
    value = json.loads(text)
    return value.keys() == {"city", "days"} and len(value["city"]) <= 6 and 1 <= value["days"] <= 9


def begins_validly(text):
    for whole in ('{"city": "", "days": 1}', '{"days": 1, "city": ""}'):
        for start in range(len(whole) + 1):
            with contextlib.suppress(json.JSONDecodeError):
                if valid(text + whole[start:]):
                    return True
    return False


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_hybrid_model(tmp_path_factory.mktemp("model"), "qwen", TOOL_TEMPLATE)
    tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def kvd(tmp_path_factory):
    with Kvd("--ram", "128M", "--disk", tmp_path_factory.mktemp("disk"), "--disk-size", "256M") as kvd:
        yield kvd


@pytest.fixture(scope="module")
def server(folder, kvd):
    flags = ["--load_format=dummy", "--served-model-name", "tiny", "--tool-call-parser", "qwen3_coder"]
    flags += ["--speculative-config", '{"method":"mtp","num_speculative_tokens":2}', "--max-num-seqs", 64]
    with Server(folder, "--kvd", kvd.directory, "--always-load-hits", *flags) as server:
        yield server
    assert server.process.returncode == 0 and "Traceback" not in server.log, server.log


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_official_client(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    ask = ASK | {"max_completion_tokens": 6, "n": 2, "seed": 1, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for reply in (whole, *chunks[-1:]):
        type(reply).model_validate(reply.model_dump())
    texts = [choice.message.content for choice in whole.choices]
    assert texts == [choice.message.content for choice in streamed.choices] and texts[0] != texts[1]
    assert whole.usage == chunks[-1].usage and whole.usage.completion_tokens == 12
    assert [len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content] == [2] * 6
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**ASK | {"model": "other"})
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="tiny", prompt="a", max_tokens=20_000)
    assert refused.value.code == "context_length_exceeded"


def test_the_official_async_client(server):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            fields = {"model": "tiny", "prompt": "the city", "temperature": 0, "max_tokens": 8}
            whole, stream = await asyncio.gather(
                *(client.completions.create(**fields, stream=s) for s in (False, True))
            )
            assert whole.choices[0].text == "".join([chunk.choices[0].text async for chunk in stream])
            chat = await client.chat.completions.create(**ASK, max_tokens=3, logit_bias={token("X"): 100})
            assert chat.choices[0].message.content == "XXX"

    asyncio.run(ask())


def test_echo_gives_a_prompt_the_scores_that_its_tokens_had_when_generated(server):
    first = server.complete([5, 6, 7], 6, logprobs=1)
    again = server.complete([5, 6, 7, *first.tokens], 0, logprobs=1, echo=True)
    scores = [answer.choice["logprobs"]["token_logprobs"] for answer in (first, again)]
    assert scores[1][0] is None and scores[1][3:] == pytest.approx(scores[0], abs=1e-3)


def choices(server, **fields):
    return server.post("/v1/chat/completions", ASK | {"n": 3, "seed": 0, "max_tokens": 1000} | fields)["choices"]


def test_tool_choice_is_enforced_under_mtp(server):
    drafted = server.metric("inferd_draft_tokens_total")
    eager = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": {token("<tool_call>"): 100}}
    calling = eager | {"logit_bias": eager["logit_bias"] | {token(CALL_START): 100}}
    hasty = eager | {"logit_bias": {token("</think>"): 100}}
    cases = [
        (hasty, "required", {"weather", "tides"}),
        (hasty, {"type": "function", "function": {"name": "tides"}}, {"tides"}),
        (calling, "auto", {"weather", "tides"}),
    ]
    for fields, tool_choice, names in cases:
        for choice in choices(server, **fields, tool_choice=tool_choice):
            (call,) = choice["message"]["tool_calls"]
            assert choice["finish_reason"] == "tool_calls"
            assert call["function"]["name"] in names and valid(call["function"]["arguments"])
    for choice in choices(server, **eager, tool_choice="none", max_tokens=4):
        assert "<tool_call>" not in str(choice) and "tool_calls" not in choice["message"]
    assert server.metric("inferd_draft_tokens_total") > drafted


def test_parallel_calls_reach_the_official_clients_stream(client):
    bias = {token("<think>"): -100, token("<|im_end|>"): -100, token("<|endoftext|>"): -100}
    ask = ASK | {"tools": TOOLS, "tool_choice": "required", "seed": 0, "max_tokens": 260, "logit_bias": bias}
    with client.chat.completions.stream(**ask) as stream:
        list(stream)
        choice = stream.current_completion_snapshot.choices[0]
    calls = choice.message.tool_calls
    assert choice.finish_reason == "length" and len({call.id for call in calls}) == len(calls) >= 2
    *finished, last = (call.function.arguments for call in calls)
    assert all(map(valid, finished)) and begins_validly(last)  # The limit may fall inside the last call.
    assert valid(calls[1].function.arguments)


def test_all_dialects_agree_on_replies_and_hits_and_share_one_cache(server):
    fields = {"temperature": 0, "enable_thinking": True, "thinking_token_budget": 3, "parallel_tool_calls": False}
    fields["logit_bias"] = {token("X"): 9}
    tools = {"f": {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}}

    def replies(kind, salt, stream, question="the weather", rounds=1):
        with kind.new_client(server) as client:
            agent, said = kind(client, "the city is warm " * 30, tools, cache_salt=salt, **fields).hear(question), []
            for _ in range(rounds):
                said.append(agent.turn(stream, 99, must_call=True))
                agent.report("the weather is warm " * 20)
            return [*said, agent.turn(not stream, max_tokens=6)]

    call, answer = expected = replies(AGENTS[0], "0", stream=False)
    assert (call.reasoning, call.finish, call.cached_tokens, answer.finish) == ("XXX", "calls", 0, "length")
    assert call.calls in ([("f", {"n": 1})], [("f", {"n": 2})])
    assert answer.cached_tokens > call.prompt_tokens - 2 * 64 > 0
    for number, kind in enumerate(AGENTS[1:], 1):
        loop = replies(kind, str(number), stream=number % 2 == 1)
        assert loop == expected and [said.counts for said in loop] == [said.counts for said in expected]
        (other,) = replies(kind, "0", stream=False, question=f"{number} " * 99, rounds=0)
        assert other.cached_tokens == other.hit_end["known_tokens"] > call.prompt_tokens - 2 * 64


def test_a_system_prompt_and_a_marked_document_hit_from_their_second_use(server):
    def ask(client, first_part, question):
        agent = MessagesAgent(client, "the assistant thinks " * 60, cache_salt="marks")
        return agent.hear([first_part, {"type": "text", "text": question * 200}]).turn(max_tokens=1)

    plain = {"type": "text", "text": "X" * 200}
    marked = {"type": "text", "text": "Y" * 200, "cache_control": {"type": "ephemeral"}}
    with MessagesAgent.new_client(server) as client:
        said = [ask(client, *parts) for parts in [(plain, "A"), (marked, "A"), (marked, "B"), (plain, "B")]]
    before_question = said[0].prompt_tokens - 200 - 10
    assert said[0].cached_tokens == 0 and abs(before_question - 200 - 32 - said[1].cached_tokens) < 48
    assert abs(before_question - 32 - said[2].cached_tokens) < 48 and said[3].cached_tokens == said[1].cached_tokens
    assert [each.hit_end["reason"] for each in said] == ["new_text"] * 3 + ["no_snapshot"]
    assert [said[index].hit_end["messages"] for index in (0, 3)] == [["system"], ["messages[0]"]]


def test_response_format_is_enforced_after_reasoning(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, "strict": True}}
    bias = {token("</think>"): 4}
    replies = choices(server, response_format=wanted, reasoning_effort="low", logit_bias=bias)
    assert all(choice["finish_reason"] == "stop" and valid(choice["message"]["content"]) for choice in replies)
    assert any(choice["message"].get("reasoning_content") for choice in replies)
    bias |= {token('"'): 6, token("}"): 6}
    for choice in choices(server, response_format={"type": "json_object"}, logit_bias=bias):
        assert isinstance(json.loads(choice["message"]["content"]), dict)


def test_a_pattern_with_too_many_states_is_refused_or_followed(server):
    schema = {"type": "string", "pattern": "^.*[a-m].{60}x$"}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    body = {"prompt": "a", "max_tokens": 150, "seed": 0, "response_format": wanted, "logit_bias": {token('"'): -100}}
    assert server.request("/v1/completions", body)[0] in (200, 400)


def test_200_streams_of_which_a_third_are_dropped(server, kvd):
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 150)) for _ in range(10)]
    expected = [server.complete(prompt, 12, cache_salt="solo").tokens for prompt in prompts]

    async def stream(session, index, dropped):
        body = {"prompt": prompts[index % 10], "max_tokens": 2000 if dropped else 12, "cache_salt": str(index % 70)}
        body |= {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
        tokens, patience = [], rng.randint(1, 12)
        async with session.post(f"{server.url}/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    tokens += json.loads(line[6:])["choices"][0]["token_ids"]
                if dropped and len(tokens) >= patience:
                    return
        assert tokens == expected[index % 10]

    async def client(session, index, dropped):
        # Half of those that leave do so early: while queued, loading or prefilling.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stream(session, index, dropped), rng.random() / 2 if dropped and index % 2 else None)

    async def crowd():
        leavers = set(rng.sample(range(200), 67))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session, index, index in leavers) for index in range(200)))

    finished = server.metric("inferd_requests_finished_total", reason="length")
    asyncio.run(crowd())
    server.wait_idle()
    assert server.metric("inferd_requests_finished_total", reason="length") == finished + 133
    wait_for(lambda: not (status := kvd.status()).leases and not status.reserved_objects)


def test_bench_times_each_tier_and_a_multi_turn_load(server, kvd):
    def bench(*arguments):
        result = CliRunner().invoke(main, ["bench", *arguments, "--url", server.url, "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    rows = bench("first-token", "--lengths", "200", "--repeats", "1", "--kvd", str(kvd.directory))
    assert [(row["tier"], row["cached_tokens"]) for row in rows] == [
        ("recompute", 0),
        ("gpu", 192),
        ("ram", 192),
        ("disk", 192),
    ]
    load = ["multi-turn", "--chats", "3", "--turns", "2", "--first-len", "128", "--output-len", "3"]
    by_ids = bench(*load, "--vocab-size", "256")
    assert (by_ids["requests"], by_ids["prompt_tokens"], by_ids["cached_tokens"]) == (
        6,
        3 * (2 * 128 + 3 + 64),
        3 * 128,
    )
    assert bench(*load)["cached_tokens"] >= 3 * 128


def test_broken_http_leaves_no_traceback(server):
    host, port = server.url.removeprefix("http://").split(":")
    packed = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Encoding: gzip\r\nContent-Length: 5\r\n\r\nplain"
    for request in (b"\x16\x03\x01 not HTTP\r\n\r\n", packed):
        with socket.create_connection((host, port), timeout=30) as connection:
            connection.sendall(request)
            assert b" 400 " in connection.recv(100)
    assert server.request("/health")[0] == 200 and "Traceback" not in server.log


def test_the_text_process_has_no_torch(server):
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_sigterm_drains(server):
    """Ends the server, so it comes last."""
    stream = server.stream("/v1/completions", {"prompt": [1], "max_tokens": 100, "ignore_eos": True})
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: server.request("/health")[0] == 503)
    assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(60) == 0


def test_when_the_engine_dies_requests_fail_and_the_server_exits(folder, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "60000000"}
        with Server(
            folder, "--load-format", "dummy", "--skip-tokenizer-init", "--kv-offloading-size", 0, env=env
        ) as server:
            assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
            stream = server.stream("/v1/completions", {"prompt": [1], "max_tokens": 10_000, "ignore_eos": True})
            next(stream)
            pid = server.process.pid
            (engine,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            os.kill(int(engine), signal.SIGKILL)
            assert "was killed" in list(stream)[-1]["error"]["message"]
            assert server.process.wait(10) == 1
    assert "Error: the engine's process was killed" in server.log and "Traceback" not in server.log
