"""From a conversation as its client sent it to what chat templates take."""

import json
from typing import Any

import msgspec

from inferd.text.calls.hermes import write_call
from inferd.text.chat import Chat
from inferd.text.conversation import Call, Conversation, Message, Tool
from inferd.text.errors import InputError
from inferd.text.nesting import check_depth


def template_input(conversation: Conversation, template_source: str) -> Chat:
    tools = [_tool(tool) for tool in conversation.tools] or None
    messages: list[dict[str, Any]] = []
    for index, given in enumerate(conversation.messages):
        message = _message(given, f"messages[{index}]")
        # Templates take one system message, at the start, and a developer's message is another.
        has_developer = "developer" in (given.role, conversation.messages[0].role)
        if has_developer and len(messages) == 1 and message["role"] == messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + message["content"]
        else:
            messages.append(message)
    if "tool_calls" not in template_source:
        _spell_out_tools(messages, tools if conversation.forces_call else None)
    return Chat(
        messages, tools, conversation.variables, conversation.add_generation_prompt, conversation.continue_final_message
    )


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return tool.as_sent or {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _message(given: Message, field: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "system" if given.role == "developer" else given.role, "content": given.content}
    if given.reasoning is not None:
        message["reasoning"] = message["reasoning_content"] = given.reasoning
    if given.name is not None:
        message["name"] = given.name
    if given.call_id is not None:
        message["tool_call_id"] = given.call_id
    if given.calls:
        message["tool_calls"] = [_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(given.calls)]
    return message


def _call(call: Call, field: str) -> dict[str, Any]:
    arguments, field = call.arguments or {}, f"{field}.function.arguments"
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(field, str(error)) from None
    check_depth(arguments, field)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _spell_out_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> None:
    """For a template that knows no tools: past calls, and the tools to be called now, become ordinary text."""
    for message in messages:
        if calls := message.pop("tool_calls", None):
            texts = [message["content"], *(write_call(**call["function"]) for call in calls)]
            message["content"] = "\n".join(filter(None, texts))
    if tools:
        listing = "\n".join(json.dumps(tool.get("function"), ensure_ascii=False) for tool in tools)
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["content"] = (
            f"{messages[0]['content']}\n\nAnswer by calling one of these functions:\n{listing}".lstrip()
        )
