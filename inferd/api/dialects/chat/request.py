"""The body of a chat completion, and the core's request for it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from inferd.api.core.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    TEXT_ONLY,
    ChatRequest,
    Count,
    OfferedTool,
    ToolChoice,
    ToolName,
)
from inferd.api.decoding import convert
from inferd.api.dialects.choices import Alternatives, ChoicesBody
from inferd.api.dialects.transcript import ContentPart, Draft, finished, read_parts
from inferd.text.conversation import Call, Role, Tool
from inferd.text.errors import InputError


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


class AllowedTools(Struct):
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]
    mode: Literal["auto", "required"] = "auto"


class OneFunction(Struct, tag="function"):
    function: Function


class SomeFunctions(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatBody(ChoicesBody, kw_only=True):
    refused = (*ChoicesBody.refused, "echo")

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    """Each is a `FunctionTool`. The template gets them as they were sent."""
    tool_choice: Literal["none", "auto", "required"] | OneFunction | SomeFunctions | None = None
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
        *finished([_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)]),
        [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or ())],
        _tool_choice(body),
        body.answer_format(),
        choices=body.n or 1,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )


def _message(given: ChatMessage, place: str) -> Draft:
    if given.content is None and given.role not in ("assistant", "tool"):
        raise InputError(f"{place}.content", "this field is required")
    parts = read_parts(given.content or "", f"{place}.content")
    calls = [Call(call.function.name, call.function.arguments or {}, call.id) for call in given.tool_calls or ()]
    reasoning = given.reasoning_content or given.reasoning
    thoughts = [] if reasoning is None else [reasoning]
    return Draft(given.role, place, parts, thoughts, calls, given.tool_call_id, given.name)


def _tool(sent: dict[str, Any], place: str) -> OfferedTool:
    function = convert(sent, FunctionTool, place).function
    tool = Tool(function.name, function.description, function.parameters, function.strict, as_sent=sent)
    return OfferedTool(tool, f"{place}.function.parameters")


def _tool_choice(body: ChatBody) -> ToolChoice:
    match body.tool_choice:
        case OneFunction(function):
            return ToolChoice("required", (function.name,), single=True)
        case SomeFunctions(allowed):
            return ToolChoice(allowed.mode, tuple(tool.function.name for tool in allowed.tools))
        case mode:
            return ToolChoice(mode or "auto")
