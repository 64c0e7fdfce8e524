"""The body of a chat completion, and the core's request for it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from inferd.api.core.request import MAX_MESSAGES, MAX_TOOLS, TEXT_ONLY, ChatRequest, Count, ToolChoice, ToolName
from inferd.api.decoding import convert
from inferd.api.dialects.choices import Alternatives, ChoicesBody
from inferd.text.conversation import Call, Message, Role, Tool
from inferd.text.errors import InputError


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
    role: Role
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Struct):
    type: Literal["function"]
    function: Function


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    """Each is a `FunctionTool`. The template gets them as they were sent."""
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    modalities: list[str] | None = None


def read_chat(body: ChatBody) -> ChatRequest:
    if set(body.modalities or ()) - {"text"}:
        raise InputError("modalities", TEXT_ONLY)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs", "logprobs must be true with it")
    if body.max_completion_tokens is not None:
        body = msgspec.structs.replace(body, max_tokens=body.max_completion_tokens)
    return ChatRequest(
        body,
        [_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)],
        {f"tools[{i}].function.parameters": _tool(tool, f"tools[{i}]") for i, tool in enumerate(body.tools or ())},
        _tool_choice(body),
        body.answer_format(),
        choices=body.n or 1,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )


def _message(given: ChatMessage, field: str) -> Message:
    if given.content is None and given.role != "assistant":
        raise InputError(f"{field}.content", "this field is required")
    content = given.content or ""
    if not isinstance(content, str):
        content = "\n".join(_text(part, f"{field}.content[{index}]") for index, part in enumerate(content))
    calls = tuple(Call(call.function.name, call.function.arguments or {}, call.id) for call in given.tool_calls or ())
    reasoning = given.reasoning_content or given.reasoning
    return Message(given.role, content, reasoning, calls, given.tool_call_id, given.name)


def _text(part: ContentPart, field: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise InputError(field, f"{TEXT_ONLY}, and cannot take a part of type {part.type[:40]!r}")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise InputError(field, f"the part has no text, and {TEXT_ONLY}")
    return text


def _tool(sent: dict[str, Any], field: str) -> Tool:
    function = convert(sent, FunctionTool, field).function
    return Tool(function.name, function.description, function.parameters, function.strict, as_sent=sent)


def _tool_choice(body: ChatBody) -> ToolChoice:
    if isinstance(body.tool_choice, FunctionTool):
        return ToolChoice("required", (body.tool_choice.function.name,), single=True)
    return ToolChoice(body.tool_choice or "auto")
