"""The body of a message request, as far as inferd reads it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferd.api.core.request import MAX_MESSAGES, MAX_TOOLS, Options, StopStrings, ThinkingBudget, ToolName

Content = str | list[dict[str, Any]]
"""Text, or blocks. Each block is read by its `type`, so that one of another type is refused by name."""


class Markable(Struct, kw_only=True):
    cache_control: dict[str, Any] | None = None


class TextBlock(Markable):
    text: str


class ImageSource(Struct):
    type: str
    data: str | None = None
    url: str | None = None


class ImageBlock(Markable):
    source: ImageSource


class ThinkingBlock(Struct):
    thinking: str = ""
    signature: str | None = None


class ToolUse(Markable):
    name: str
    input: str | dict[str, Any] | None = None
    id: str | None = None


class ToolResult(Markable):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class DocumentSource(Struct):
    type: str
    data: str | None = None
    content: Content | None = None


class Document(Markable):
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResult(Markable):
    content: list[TextBlock]
    source: str | None = None
    title: str | None = None


class ToolReference(Markable):
    tool_name: str


class ChangedTool(Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: dict[str, Any] | None = None


class ToolChange(Markable):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class ToolDefinition(Markable):
    name: ToolName
    input_schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[dict[str, Any]] | None = None


class WantedTool(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: ThinkingBudget | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class KeptTurns(Struct):
    type: str
    value: Annotated[int, Meta(ge=1)] = 1


class ContextEdit(Struct):
    type: str
    keep: Literal["all"] | KeptTurns | None = None


class ContextManagement(Struct):
    edits: Annotated[list[ContextEdit], Meta(max_length=8)] = []


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class MessagesBody(Options, kw_only=True):
    refused = (*Options.refused, "compaction", "container", "mcp_servers", "thread")

    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: WantedTool | None = None
    stop_sequences: StopStrings | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""
    context_management: ContextManagement | None = None
