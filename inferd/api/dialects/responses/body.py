"""The body of a response request, as far as inferd reads it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferd.api.core.request import MAX_MESSAGES, MAX_TOOLS, Count, Options, ToolName
from inferd.api.dialects.choices import Alternatives
from inferd.api.dialects.transcript import ContentPart

Tools = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]
"""Each is read by its `type`, as are the items of the input, so that one of another type is refused by name."""


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart]


class Passage(Struct):
    text: str


class ReasoningItem(Struct):
    content: list[Passage] | None = None
    summary: list[Passage] | None = None
    encrypted_content: str | None = None


class CallItem(Struct):
    """A past call of a function, of a custom tool or of the tool search."""

    name: str = "tool_search"
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    call_id: str | None = None


class ResultItem(Struct):
    output: str | list[ContentPart] | None = None
    call_id: str | None = None


class ToolsItem(Struct):
    """Tools that a search has found, or that the client adds."""

    tools: Tools
    call_id: str | None = None


class ItemReference(Struct):
    id: str


class InputGrammar(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ToolDefinition(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputGrammar | None = None
    defer_loading: bool | None = None
    tools: Tools = []
    """Of a namespace."""


class NamedTool(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Struct):
    tools: Annotated[list[NamedTool], Meta(max_length=MAX_TOOLS)]
    mode: Literal["auto", "required"] = "auto"


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Struct):
    effort: str | None = None


class CacheOptions(Struct):
    prewarm: bool | None = None


class ResponsesBody(Options, kw_only=True):
    refused = (
        *Options.refused,
        *("background", "context_management", "conversation", "previous_input_messages", "prompt"),
    )

    input: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Count | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    prompt_cache_options: CacheOptions | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=64)] | None = None
