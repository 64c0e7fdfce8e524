"""From OpenAI's messages and tools to what chat templates and grammars take."""

import json
from typing import Any

from inferd.api.model import TextModel
from inferd.api.requests.decoding import check_depth, convert, decode
from inferd.api.requests.schema import TEXT_ONLY, ChatBody, ChatMessage, ContentPart, Function, PastCall, Tool
from inferd.text.calls.hermes import write_call
from inferd.text.chat import Chat, Message
from inferd.text.errors import InputError
from inferd.text.grammars.constraints import Constraints
from inferd.text.grammars.schemas import Schema, members
from inferd.text.grammars.trial import TOO_COMPLEX


def template_input(body: ChatBody, model: TextModel) -> Chat:
    tools = body.tools or None
    check_depth(tools, "tools")
    check_depth(body.chat_template_kwargs, "chat_template_kwargs")
    messages: list[Message] = []
    for index, given in enumerate(body.messages):
        message = _message(given, f"messages[{index}]")
        # Templates take one system message, at the start, and a developer's message is another.
        has_developer = "developer" in (given.role, body.messages[0].role)
        if has_developer and len(messages) == 1 and message["role"] == messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + message["content"]
        else:
            messages.append(message)
    if "tool_calls" not in model.need_template().source:
        _spell_out_tools(messages, tools if _forces_call(body) else None)

    variables = dict(body.chat_template_kwargs or {})
    if body.reasoning_effort:
        variables = {
            "reasoning_effort": body.reasoning_effort,
            "enable_thinking": body.reasoning_effort != "none",
        } | variables
    if body.continue_final_message and body.add_generation_prompt:
        raise InputError("continue_final_message", "add_generation_prompt must be false with it")
    add_generation_prompt = body.add_generation_prompt is not False and not body.continue_final_message
    return Chat(messages, tools, variables, add_generation_prompt, bool(body.continue_final_message))


def reply_constraints(body: ChatBody, model: TextModel, answer: str | None) -> Constraints:
    functions = [convert(tool, Tool, f"tools[{index}]").function for index, tool in enumerate(body.tools or ())]
    names = {function.name for function in functions}
    if len(names) < len(functions):
        raise InputError("tools", "two functions have the same name")
    forced = _forces_call(body)
    if isinstance(body.tool_choice, Tool):
        if (name := body.tool_choice.function.name) not in names:
            raise InputError("tool_choice", f"there is no function {name!r} in tools")
        names = {name}
    if forced and not names:
        raise InputError("tool_choice", "a call is required, but there are no tools")
    if not forced and (body.tool_choice == "none" or not names or not model.markup.knows_calls):
        return Constraints(answer, must_not_call=bool(names) and model.markup.knows_calls)
    tools = {f.name: _arguments(f, forced, index) for index, f in enumerate(functions) if f.name in names}
    parallel = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, Tool)
    return Constraints(answer, tools, must_call=forced, parallel_calls=parallel and model.markup.knows_calls)


def _forces_call(body: ChatBody) -> bool:
    return body.tool_choice not in (None, "none", "auto")


def _arguments(function: Function, forced: bool, index: int) -> Schema:
    field = f"tools[{index}].function.parameters"
    root: dict[str, Any] = {"type": "object"} | (function.parameters or {"properties": {}})
    problem = Schema(root, bool(function.strict)).problem()
    if not problem and root["type"] != "object":
        problem = "the arguments must be of type object"
    if problem and (forced or function.strict or problem == TOO_COMPLEX):
        raise InputError(field, problem)
    if problem:
        # Agents bring tools from many sources, and one loose schema should not stop the whole chat.
        return Schema({"type": "object"})
    known = members(root)
    if known and known.others is False and known.required.keys() <= root.get("properties", {}).keys():
        root["additionalProperties"] = False
    return Schema(root, bool(function.strict))


def _message(given: ChatMessage, field: str) -> Message:
    if given.content is None and given.role != "assistant":
        raise InputError(f"{field}.content", "this field is required")
    content = given.content or ""
    if not isinstance(content, str):
        content = "\n".join(_text(part, f"{field}.content[{index}]") for index, part in enumerate(content))
    message: Message = {"role": "system" if given.role == "developer" else given.role, "content": content}
    if (reasoning := given.reasoning_content or given.reasoning) is not None:
        message["reasoning"] = message["reasoning_content"] = reasoning
    if given.name is not None:
        message["name"] = given.name
    if given.tool_call_id is not None:
        message["tool_call_id"] = given.tool_call_id
    if given.tool_calls:
        message["tool_calls"] = [_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(given.tool_calls)]
    return message


def _text(part: ContentPart, field: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise InputError(field, f"{TEXT_ONLY}, and cannot take a part of type {part.type[:40]!r}")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise InputError(field, f"the part has no text, and {TEXT_ONLY}")
    return text


def _call(call: PastCall, field: str) -> dict[str, Any]:
    arguments, field = call.function.arguments or {}, f"{field}.function.arguments"
    if isinstance(arguments, str):
        arguments = decode(arguments.encode(), dict[str, Any], field)
    check_depth(arguments, field)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _spell_out_tools(messages: list[Message], tools: list[dict[str, Any]] | None) -> None:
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
