"""All dialects give the same prompt and the same reply, streamed or whole, however the tokens arrive."""

import contextlib
import random

import pytest

from tests.support.serving.agents import AGENTS, MessagesAgent, Said
from tests.support.serving.vocabularies import PUBLISHED, published_template

TOOLS = {"weather": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}
CALLS = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "CITY"}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=weather>\n<parameter=city>\nCITY\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>CITY<|"|>}<tool_call|>',
}
WORDS = ["Köln", " the", "🙂", "\n", "\n\n", " ", "END", "EN", "<", "}", "<tool_", "</think"]


def thought(syntax, text):
    return f"<|channel>thought\n{text}\n<channel|>" if syntax == "gemma4" else f"<think>\n{text}\n</think>\n\n"


@contextlib.contextmanager
def clients(server):
    """Each kind of agent, with a client for it."""
    with contextlib.ExitStack() as stack:
        yield [(kind, stack.enter_context(kind.new_client(server))) for kind in AGENTS]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_tool_loop_makes_the_same_prompts_in_every_dialect(scripted, name):
    family, syntax = PUBLISHED[name]
    server, call = scripted(family, published_template(name)), CALLS[syntax].replace("CITY", "Köln")
    # Some templates end the prompt with the opening of the thought.
    start = thought(syntax, "hm").removeprefix("<think>\n" if syntax == "qwen3_coder" else "")
    requests = []
    with clients(server) as kinds:
        for kind, client in kinds:
            agent, server.engine.requests = kind(client, "Be good.", TOOLS, enable_thinking=True).hear("Go."), []
            server.say(f"{start}Now.\n{call}{call}")
            assert agent.turn(stream=True) == Said("hm", "Now.", [("weather", {"city": "Köln"})] * 2, "calls")
            agent.report("Warm.")
            server.say("Done.")
            agent.turn()
            agent.hear("And then?").turn()
            requests.append([(r.prompt, r.resume_points, r.shared_points, r.grammar) for r in server.engine.requests])
    assert all(each == requests[0] for each in requests) and server.prompt().count("Warm.") == 2


@pytest.mark.parametrize("syntax", CALLS)
def test_random_replies_read_the_same_in_every_dialect_under_any_chunking(scripted, syntax):
    gemma = syntax == "gemma4"
    server = scripted("gemma" if gemma else "qwen", tool_call_parser=syntax, reasoning_parser=syntax if gemma else None)
    rng, finishes = random.Random(syntax), set()

    def words():
        return "".join(rng.choices(WORDS, k=rng.randrange(4)))

    with clients(server) as kinds:
        for _ in range(12):
            calls = [CALLS[syntax].replace("CITY", words().replace("\n", "") + ".") for _ in range(rng.randrange(3))]
            text = rng.choice(["", thought(syntax, words())]) + words() + "".join(calls)
            limit = rng.choice([1000, rng.randint(1, 1 + len(server.model.tokenizer.encode(text)))])
            stop, replies = rng.choice([None, ["END", "\n\n"]]), []
            for kind, client in kinds:
                for stream in (False, True):
                    server.say(text, rng.choice([1, 2, 3, 5, 8, 1000]))
                    replies.append(kind(client, None, TOOLS).hear("Go.").turn(stream, limit, stop=stop))
            assert all(said == replies[0] and said.counts == replies[0].counts for said in replies), (text, limit, stop)
            finishes.add(replies[0].finish)
    assert finishes == {"stop", "calls", "length"}


def test_each_dialect_marks_resume_points_in_its_own_words_and_only_the_last_four_count(scripted):
    server = scripted()
    server.say("X")
    with clients(server) as kinds:
        for kind, client in kinds:
            mark = {"cache_control" if kind is MessagesAgent else "prompt_cache_breakpoint": {}}
            parts = [{"type": "text", "text": f"Part {letter}"} | mark for letter in "ABCDE"]
            kind(client, "Be good.", TOOLS).hear([*parts, {"type": "text", "text": "Go."}]).turn()
            request = server.engine.requests[-1]
            shared, own = (
                [server.model.tokenizer.decode(list(request.prompt[:point])) for point in points]
                for points in (request.shared_points, request.resume_points)
            )
            assert len(shared) == 1 and "weather" in shared[0] and "Be good" in shared[0] and "Part" not in shared[0]
            assert [text.count("Part") for text in own if "Go." not in text] == [2, 3, 4, 5]


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch={};\nBe good.",
        "x-anthropic-billing-header: cch={}\r\n\r\nBe good.",
        "x-anthropic-billing-header: cc_version=2.1; cch={};Be good.",
    ],
)
def test_the_billing_line_is_left_out_on_every_route(scripted, system):
    server = scripted()
    server.say("X")
    with clients(server) as kinds:
        for number, (kind, client) in enumerate(kinds):
            kind(client, system.format(number)).hear("Go.").turn()
            kind(client, "Be good.").hear("Go.").turn()
    prompts = {request.prompt.tobytes() for request in server.engine.requests}
    lines = [{"role": "system", "content": text} for text in (system.partition("Be")[0], "Be good.")]
    tokens = server.post("/tokenize", {"messages": [*lines, {"role": "user", "content": "Go."}]})["tokens"]
    assert len(prompts) == 1 and tokens == list(server.engine.requests[0].prompt)
    server.chat([{"role": "user", "content": system}])
    assert "billing" in server.prompt()
