"""No field of OpenAI's, Anthropic's or vLLM's schemas that could change an answer is ignored.

Each must have an effect, or be refused by name, or stand in `HARMLESS`. The official clients' fields are read from
their types, so a new one fails here until it is given one of those fates.
"""

import json
import re

import anthropic.types.beta.message_create_params
import msgspec
import openai.types.chat.completion_create_params
import openai.types.completion_create_params
import openai.types.responses.response_create_params
import pytest

from tests.support.serving.vocabularies import TOOL_TEMPLATE

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
)
CLIENTS = {
    CHAT: openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
    COMPLETIONS: openai.types.completion_create_params.CompletionCreateParamsStreaming,
    RESPONSES: openai.types.responses.response_create_params.ResponseCreateParamsStreaming,
    MESSAGES: anthropic.types.beta.message_create_params.MessageCreateParamsStreaming,
}
# What vLLM 0.36 adds to each of those.
_ALL = """cache_salt ec_transfer_params kv_transfer_params min_tokens mm_payload return_mm_kwargs top_k vllm_xargs
    watermarking"""
_OPENAI = f"""{_ALL} ignore_eos include_stop_str_in_output min_p priority repetition_penalty request_id session_id
    skip_special_tokens spaces_between_special_tokens stop_token_ids structured_outputs thinking_token_budget"""
_CHOICES = f"""{_OPENAI} add_special_tokens allowed_token_ids bad_words echo length_penalty logprob_token_ids
    prompt_logprobs repetition_detection response_format return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start stream_interval
    truncate_prompt_tokens truncation_side use_beam_search"""
VLLM = {
    CHAT: f"""{_CHOICES} add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
        enable_thinking include_reasoning media_io_kwargs mm_processor_kwargs return_prompt_text""",
    COMPLETIONS: f"{_CHOICES} prompt_embeds",
    RESPONSES: f"""{_OPENAI} chat_template_kwargs enable_response_messages frequency_penalty include_reasoning
        logit_bias media_io_kwargs mm_processor_kwargs presence_penalty previous_input_messages seed stop""",
    MESSAGES: f"{_ALL} chat_template_kwargs temperature top_p",
}
HARMLESS = {
    "say who asks, or how a service bills and routes": """access_programs betas billing_policy fallback_credit_token
        fallbacks inference_geo metadata request_id resumption safety_identifier server_timeout_minutes service_tier
        session_id speed storage_routing user user_profile_id workspace_id""",
    "concern speed or caching alone": """cache_control ec_transfer_params kv_transfer_params prediction
        prompt_cache_key prompt_cache_options prompt_cache_retention stream_interval""",
    "ask for more to be said about the answer": """diagnostics enable_response_messages return_mm_kwargs
        return_prompt_text return_token_offsets return_weight_versions routed_experts_prompt_start stream_options""",
    "matter only beside something that is refused": """background_options image length_penalty max_tool_calls
        mm_payload truncation_side""",
    "gives an error in place of a shortened prompt": "truncation",
    "is for tokenizers that put spaces between tokens, and ours never do": "spaces_between_special_tokens",
    "have tests of their own": "media_io_kwargs mm_processor_kwargs store",
}
USER, FORMAT = {"role": "user", "content": "Go."}, {"type": "json_schema", "schema": {"type": "integer"}}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "f"}}],
    RESPONSES: [{"type": "function", "name": "f"}],
    MESSAGES: [{"name": "f", "input_schema": {}}],
}
BASES = {
    CHAT: {"messages": [USER]},
    COMPLETIONS: {"prompt": "Go.", "max_tokens": 99},
    RESPONSES: {"input": "Go."},
    MESSAGES: {"messages": [USER], "max_tokens": 99},
}
# A value that asks for something, by the field's name or by its route and name. Any other field gets `True`.
VALUES = {
    **dict.fromkeys(
        ["frequency_penalty", "min_p", "presence_penalty", "repetition_penalty", "temperature", "top_p"], 0.5
    ),
    **dict.fromkeys(["best_of", "max_completion_tokens", "max_output_tokens", "max_tokens", "min_tokens", "n"], 2),
    **dict.fromkeys(
        ["priority", "seed", "thinking_token_budget", "top_k", "top_logprobs", (COMPLETIONS, "logprobs")], 2
    ),
    **dict.fromkeys(["cache_salt", "input", "instructions", "model", "previous_response_id", "prompt", "system"], "Y"),
    **dict.fromkeys(["stop", "stop_sequences"], ("Y",)),
    **dict.fromkeys(["reasoning_effort", "verbosity"], "low"),
    **dict.fromkeys(
        ["add_generation_prompt", "include_reasoning", "parallel_tool_calls", "skip_special_tokens"], False
    ),
    **{(path, "tools"): tools for path, tools in TOOLS.items()},
    (COMPLETIONS, "add_special_tokens"): False,
    (MESSAGES, "tool_choice"): {"type": "any"},
    (MESSAGES, "context_management"): {"edits": [{"type": "compact_20260112"}]},
    "chat_template_kwargs": {"verbosity": "low"},
    "documents": [{"text": "Y"}],
    "include": ["message.output_text.logprobs"],
    "logit_bias": {"5": 1},
    "messages": [USER, USER],
    "modalities": ["audio"],
    "output_config": {"format": FORMAT},
    "reasoning": {"effort": "low"},
    "response_format": {"type": "json_object"},
    "stop_token_ids": [5],
    "text": {"format": FORMAT},
    "thinking": {"type": "adaptive"},
    "tool_choice": "required",
}
TEMPLATE = "{{ documents }}{{ verbosity }}{{ add_generation_prompt }}<|channel>thought<channel|>" + TOOL_TEMPLATE


def beside(path, name):
    """What a field needs in order to matter."""
    if name in ("tool_choice", "parallel_tool_calls"):
        return {"tools": TOOLS[path]}
    if name == "return_tokens_as_token_ids":
        return {"logprobs": True if path == CHAT else 1}
    return {"stop": "Y"} if name == "include_stop_str_in_output" else {}


@pytest.mark.parametrize("path", CLIENTS)
def test_every_field_has_an_effect_or_is_refused_or_cannot_change_an_answer(scripted, path):
    server = scripted("gemma", TEMPLATE, reasoning_parser="gemma4", tool_call_parser="gemma4")
    server.say("<|channel>thought\nhm<channel|>X<bos>YZ", run_tokens=4096)
    server.engine.script += [server.model.tokenizer.eos_id] * 4096

    def outcome(body):
        """What the engine was asked and what the model is said to have answered, or else the error."""
        server.engine.requests.clear()
        status, data = server.request(path, body)
        if status != 200:
            return json.loads(data)["error"]["message"]
        reply = json.loads(re.sub(rb'"id":"\w+"', b'"id":""', data)) if data.startswith(b"{") else {}
        asked = [msgspec.structs.replace(request, id=0) for request in server.engine.requests]
        return asked, [reply.get(part) for part in ("choices", "output", "content")]

    harmless, ignored = " ".join(HARMLESS.values()).split(), []
    for name in sorted({*CLIENTS[path].__annotations__, *VLLM[path].split()}.difference(harmless)):
        base = BASES[path] | beside(path, name)
        without, given = outcome(base), outcome(base | {name: VALUES.get((path, name), VALUES.get(name, True))})
        assert not isinstance(without, str), without
        if isinstance(given, str):
            assert name in given and "Expected" not in given, given
        ignored += [name] * (given == without)
    assert ignored == []


def test_the_switches_for_thinking_have_an_order(scripted):
    server = scripted()
    server.say("X")
    for fields, thinks in [
        ({"enable_thinking": True}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high", "enable_thinking": False}, False),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, True),
    ]:
        server.chat([USER], **fields)
        assert server.prompt().endswith("<think>\n") == thinks


def test_reasoning_that_is_not_included_is_left_out_and_still_counted(scripted):
    server = scripted()
    server.say("<think>\nhm\n</think>\n\nX")
    hidden, shown = (server.chat([USER], 99, include_reasoning=include) for include in (False, True))
    assert hidden.choice["message"] == {"role": "assistant", "content": "X"}
    assert shown.choice["message"]["reasoning"] == "hm" and hidden.body["usage"] == shown.body["usage"]
