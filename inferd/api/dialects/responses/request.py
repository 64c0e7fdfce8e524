"""From a response request, and the stored responses that it refers to, to the core's request."""

from dataclasses import dataclass
from typing import Any

import msgspec

from inferd.api.core.request import MAX_MESSAGES, AnswerFormat, ChatRequest
from inferd.api.decoding import convert, decode
from inferd.api.dialects.responses.body import (
    CallItem,
    ItemReference,
    MessageItem,
    ReasoningItem,
    ResponsesBody,
    ResultItem,
    ToolsItem,
)
from inferd.api.dialects.responses.store import MAX_HISTORY_BYTES, Owner, ResponseStore
from inferd.api.dialects.responses.tools import CUSTOM_ARGUMENT, Toolbox, function_name, tool_choice
from inferd.api.dialects.transcript import Draft, Part, finished, read_parts, unpack_reasoning
from inferd.api.gate.exchange import Exchange
from inferd.images.sent import MAX_IMAGES_BYTES
from inferd.text.conversation import Call, Role
from inferd.text.errors import InputError
from inferd.text.nesting import check_depth

_FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}


@dataclass(frozen=True)
class ResponseRequest:
    body: ResponsesBody
    owner: Owner
    chat: ChatRequest
    tools: Toolbox
    input: list[bytes]
    """This request's own items as JSON, with references resolved."""


def read_response(body: ResponsesBody, owner: Owner, store: ResponseStore) -> ResponseRequest:
    earlier = store.history(owner, body.previous_response_id) if body.previous_response_id else []
    own = _own_items(body, owner, store)
    size_bytes = sum(map(len, earlier + own))
    if len(earlier) + len(own) > MAX_MESSAGES or size_bytes > MAX_IMAGES_BYTES:
        raise _history_too_large()
    if exchange := Exchange.find():
        exchange.weigh(earlier + own)

    tools = Toolbox(body.tools or [])
    history = _History(tools, body.instructions)
    for item in earlier:
        history.add(item, "previous_response_id")
    stored_images = sum(part.image is not None for draft in history.drafts for part in draft.parts)
    for index, item in enumerate(own):
        history.add(item, "input" if isinstance(body.input, str) else f"input[{index}]")
    if not history.drafts:
        raise InputError("input", "this field is required")
    messages, places, images = finished(history.drafts)
    if size_bytes - sum(len(image.text) for image in images) > MAX_HISTORY_BYTES:
        raise _history_too_large()
    wants_logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in (body.include or ())
    chat = ChatRequest(
        _options(body),
        messages,
        places,
        images,
        tools.offered(),
        tool_choice(body.tool_choice),
        _answer_format(body),
        logprobs=(body.top_logprobs or 0) if wants_logprobs else None,
        scores_text=wants_logprobs,
        prompt_only=bool(body.prompt_cache_options and body.prompt_cache_options.prewarm),
        field_names=_FIELD_NAMES,
        stored_images=stored_images,
    )
    return ResponseRequest(body, owner, chat, tools, own)


def _history_too_large() -> InputError:
    limits = f"{MAX_MESSAGES} items and {MAX_HISTORY_BYTES} bytes, or {MAX_IMAGES_BYTES} with its images"
    return InputError("input", f"with the stored items that it refers to, it may have at most {limits}")


def _own_items(body: ResponsesBody, owner: Owner, store: ResponseStore) -> list[bytes]:
    sent = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or []
    check_depth(sent, "input")
    items = []
    for index, item in enumerate(sent):
        if _type(item) != "item_reference":
            items.append(msgspec.json.encode(item))
        elif found := store.item(owner, wanted := convert(item, ItemReference, f"input[{index}]").id):
            items.append(found)
        else:
            raise InputError(f"input[{index}].id", f"the item {wanted[:100]!r} is not stored; send the item itself")
    return items


def _type(item: dict[str, Any]) -> object:
    return item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")


def _options(body: ResponsesBody) -> ResponsesBody:
    options = {
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "verbosity": body.text and body.text.verbosity,
    }
    return msgspec.structs.replace(body, **{name: value for name, value in options.items() if value is not None})


def _answer_format(body: ResponsesBody) -> AnswerFormat | None:
    wanted = body.text.format if body.text else None
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return AnswerFormat({"type": "object"}, True, "text.format")
    if wanted.schema is None:
        raise InputError("text.format.schema", "this field is required")
    return AnswerFormat(wanted.schema, bool(wanted.strict), "text.format.schema")


class _History:
    """The items of one reply (its reasoning, its text and its calls) become one message again."""

    def __init__(self, tools: Toolbox, instructions: str | None) -> None:
        self.drafts = [Draft("system", "instructions", [Part(instructions)])] if instructions else []
        self._tools = tools

    def add(self, data: bytes, place: str) -> None:
        item = decode(data, dict[str, Any], place)
        match _type(item):
            case "message":
                self._message(convert(item, MessageItem, place), place)
            case "reasoning":
                self._reasoning(convert(item, ReasoningItem, place), place)
            case "function_call" | "custom_tool_call" | "tool_search_call":
                past = convert(item, CallItem, place)
                arguments = past.arguments or {} if past.input is None else {CUSTOM_ARGUMENT: past.input}
                self._reply(place).calls.append(Call(function_name(past.name, past.namespace), arguments, past.call_id))
            case "function_call_output" | "custom_tool_call_output":
                result = convert(item, ResultItem, place)
                parts = read_parts(result.output or "", f"{place}.output")
                self.drafts.append(Draft("tool", place, parts, call_id=result.call_id))
            case "tool_search_output" | "additional_tools" as kind:
                found = convert(item, ToolsItem, place)
                parts = [self._tools.load(found.tools, f"{place}.tools")]
                role: Role = "tool" if kind == "tool_search_output" else "developer"
                self.drafts.append(Draft(role, place, parts, call_id=found.call_id))
            case kind:
                raise InputError(f"{place}.type", f"inferd cannot take an item of type {str(kind)[:40]!r}")

    def _message(self, message: MessageItem, place: str) -> None:
        parts, last = read_parts(message.content, f"{place}.content"), self._last_reply()
        if message.role == "assistant" and last and (last.calls or not last.parts):
            last.parts += parts
        else:
            self.drafts.append(Draft(message.role, place, parts))

    def _reasoning(self, item: ReasoningItem, place: str) -> None:
        content, summary = (
            "\n".join(each.text for each in passages or ()) for passages in (item.content, item.summary)
        )
        if text := content or unpack_reasoning(item.encrypted_content) or summary:
            # It may come after its reply's text, but further reasoning begins another reply.
            if (last := self._last_reply()) and last.thoughts:
                self.drafts.append(Draft("assistant", place))
            self._reply(place).thoughts.append(text)

    def _reply(self, place: str) -> Draft:
        if self._last_reply() is None:
            self.drafts.append(Draft("assistant", place))
        return self.drafts[-1]

    def _last_reply(self) -> Draft | None:
        return self.drafts[-1] if self.drafts and self.drafts[-1].role == "assistant" else None
