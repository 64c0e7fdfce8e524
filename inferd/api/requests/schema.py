"""The request bodies. Unknown fields are ignored, and null means the default."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from inferd.engine.messages import MAX_LOGIT_BIAS, MAX_LOGPROBS, MAX_STOP_TOKENS

TEXT_ONLY = "inferd is text-only"

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_MESSAGES = 16384
MAX_TOOLS = 512

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=1024)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Salt = Annotated[str, Meta(max_length=1024)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Addressed(Struct, kw_only=True):
    model: str | None = None
    cache_salt: Salt | None = None


class Generating(Addressed, kw_only=True):
    """What chats and completions share."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_LOGIT_BIAS)] | None = None

    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None


# Ignoring one of these would give another answer than the one asked for.
UNSUPPORTED = (
    *("allowed_token_ids", "audio", "bad_words", "chat_template", "function_call", "functions", "guided_choice"),
    *("guided_grammar", "guided_json", "guided_regex", "prompt_embeds", "prompt_logprobs", "structured_outputs"),
    *("suffix", "truncate_prompt_tokens", "use_beam_search"),
)


class CompletionBody(Generating, kw_only=True):
    prompt: msgspec.Raw
    """Text, token ids, or a list of either."""
    add_special_tokens: bool | None = None
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: Count | None = None


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class ChatBody(Generating, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    """Each is a `Tool`. The template gets them as they were sent."""
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    modalities: list[str] | None = None


class TokenizeBody(Addressed, kw_only=True):
    """Has a `prompt`, or else is read again as a `ChatBody`."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Addressed, kw_only=True):
    tokens: list[int]
