"""Requests of kinds that agents send, each with what a scripted model says to it. No token of that may be masked."""

import json
from pathlib import Path

import pytest

from tests.support.serving.replies import compiler, first_masked
from tests.support.serving.vocabularies import PUBLISHED, published_template

CHAT = "/v1/chat/completions"
FILES = sorted(Path(__file__).with_name("agent_requests").glob("*.json"))
STEPS = {f"{path.stem}-{n}": step for path in FILES for n, step in enumerate(json.loads(path.read_text())["steps"])}
TURNS = {"qwen": ("<|im_start|>assistant", "<|im_end|>"), "gemma": ("<|turn>model", "<turn|>")}


@pytest.mark.parametrize("name", STEPS)
def test_a_request_gets_its_right_result(scripted, name):
    step, family = STEPS[name], PUBLISHED[STEPS[name]["template"]][0]
    server = scripted(family, published_template(step["template"]))
    tokenizer, said = server.model.tokenizer, step["model_says"]
    pieces = [said] if isinstance(said, str) else said
    server.engine.script = [*(token for text in pieces for token in tokenizer.encode(text)), tokenizer.eos_id]

    message = server.post(CHAT, step["request"] | {"stream": False})["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(CHAT, step["request"])]
    request, prompt = server.engine.requests[-1], server.prompt()
    if request.grammar:
        matcher = compiler(family).matcher(request.grammar, request.stop_token_ids)
        assert first_masked(matcher, server.engine.script) is None
    assert bool(request.grammar) == ("tools" in step["request"])

    calls = [call["function"] for call in message.get("tool_calls", ())]
    fragments = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(fragments) == "".join(call["arguments"] for call in calls)
    assert "".join(delta.get("content") or "" for delta in deltas) == (message["content"] or "")
    opening, closing = TURNS[family]
    checks = {
        "calls": lambda want: [[call["name"], json.loads(call["arguments"])] for call in calls] == want,
        "content": lambda want: message["content"] == want,
        "prompt_has": lambda want: all(text in prompt for text in want),
        "prompt_order": lambda want: sorted(want, key=prompt.index) == want,
        "token_counts": lambda want: {text: request.prompt.count(tokenizer.added_ids[text]) for text in want} == want,
        "turn_is_open": lambda want: (prompt.rindex(opening) > prompt.rfind(closing)) == want,
        "least_call_chunks": lambda want: len(fragments) >= want,
    }
    for kind, want in step["expect"].items():
        assert checks[kind](want), (kind, message, prompt)
