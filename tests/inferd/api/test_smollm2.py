"""Real weights, through the official client, against transformers."""

import json

import pytest

from tests.support.serving.server import Kvd, Server, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = " ".join(f"Shelf {n} holds {thing}." for n, thing in enumerate(["apples", "nails", "maps", "candles"] * 4))
MESSAGES = [{"role": "user", "content": f"{FACTS}\n\n1. What is on shelf 2?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]


def reference():
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    try:
        # AutoTokenizer would drop the rule for digits that tokenizer.json has.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"needs {MODEL} from the hub")
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return prompt["input_ids"].shape[1], tokenizer.decode(reply, skip_special_tokens=True)


def test_it_says_what_transformers_says_cold_and_after_a_kill():
    openai = pytest.importorskip("openai")
    prompt_tokens, expected = reference()
    with Kvd("--ram", "128M") as kvd:
        flags = ["--kvd", kvd.directory, "--dtype", "float32", "--max-model-len", 512, "--max-num-batched-tokens", 256]
        for cached in ({}, {"ram": (prompt_tokens - 1) // 64 * 64}):
            with Server(MODEL, *flags) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
                wait_for(lambda: server.metric("inferd_kvd_attached"))
                reply = client.chat.completions.create(model=MODEL, messages=MESSAGES, temperature=0, max_tokens=12)
                details = reply.usage.prompt_tokens_details
                assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected, prompt_tokens)
                assert (details.cached_tokens, details.cached_tokens_by_tier) == (sum(cached.values()), cached)
                if cached:
                    check_a_forced_call_is_valid(client)
                server.kill()


def check_a_forced_call_is_valid(client):
    """This model's template knows no tools."""
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = client.chat.completions.create(
        model=MODEL, messages=question, tools=TOOLS, tool_choice="required", temperature=0, max_tokens=64
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
