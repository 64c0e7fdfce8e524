"""From a message request to the core's request."""

from collections.abc import Iterator
from typing import Any

import msgspec

from inferd.api.core.request import AnswerFormat, ChatRequest
from inferd.api.decoding import convert
from inferd.api.dialects.messages.body import (
    Content,
    ContextEdit,
    Document,
    ImageBlock,
    ImageSource,
    MessagesBody,
    SearchResult,
    TextBlock,
    ThinkingBlock,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
    Turn,
)
from inferd.api.dialects.messages.tools import Toolbox
from inferd.api.dialects.transcript import TEXT_AND_IMAGES, Draft, Part, finished, unpack_reasoning
from inferd.images.sent import SentImage
from inferd.text.conversation import Call
from inferd.text.errors import InputError
from inferd.text.nesting import check_depth

_FIELD_NAMES = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}


def read_messages(body: MessagesBody) -> ChatRequest:
    tools = Toolbox(body.tools or [])
    drafts = _History(tools).read(body)
    for index, edit in enumerate(body.context_management.edits if body.context_management else ()):
        _apply(edit, drafts, f"context_management.edits[{index}]")
    # A last message of the assistant is the beginning of the reply.
    prefilled = bool(drafts) and drafts[-1].role == "assistant" and not drafts[-1].calls
    if prefilled and not any(part.text or part.image for part in drafts[-1].parts):
        prefilled = False
        drafts.pop()
    if not drafts:
        raise InputError("messages", "they have no content")
    messages, places, images = finished(drafts)
    if tools.marked:
        # Most templates write the tools before the first message's text.
        messages[0] = msgspec.structs.replace(messages[0], marks=(0, *messages[0].marks))
    return ChatRequest(
        _options(body, prefilled),
        messages,
        places,
        images,
        tools.offered(),
        tools.choice(body.tool_choice),
        _answer_format(body),
        prompt_only=body.max_tokens == 0,
        max_tokens_is_a_bound=True,
        field_names=_FIELD_NAMES,
    )


def _options(body: MessagesBody, prefilled: bool) -> MessagesBody:
    configs = [body.output_config, *(turn.output_config for turn in body.messages)]
    efforts = [config.effort for config in configs if config and config.effort]
    options = {
        "stop": body.stop_sequences,
        "reasoning_effort": efforts[-1] if efforts else None,
        "continue_final_message": prefilled or None,
        "enable_thinking": body.thinking and body.thinking.type in ("enabled", "adaptive"),
        "thinking_token_budget": body.thinking and body.thinking.budget_tokens,
    }
    return msgspec.structs.replace(body, **{name: value for name, value in options.items() if value is not None})


def _answer_format(body: MessagesBody) -> AnswerFormat | None:
    if body.output_config and body.output_config.format:
        return AnswerFormat(body.output_config.format.schema, True, "output_config.format.schema")
    return AnswerFormat(body.output_format.schema, True, "output_format.schema") if body.output_format else None


def _apply(edit: ContextEdit, drafts: list[Draft], place: str) -> None:
    if not edit.type.startswith("clear_thinking"):
        raise InputError(f"{place}.type", f"inferd does not support {edit.type[:40]!r}")
    if edit.keep == "all" or (edit.keep and edit.keep.type == "all"):
        return
    turns_left, turn_thinks = edit.keep.value if edit.keep else 1, False
    for draft in reversed(drafts):
        if draft.role == "user":
            turns_left, turn_thinks = turns_left - turn_thinks, False
        elif turns_left <= 0:
            draft.thoughts.clear()
        else:
            turn_thinks |= bool(draft.thoughts)


class _History:
    def __init__(self, tools: Toolbox) -> None:
        self._tools = tools
        self._drafts: list[Draft] = []

    def read(self, body: MessagesBody) -> list[Draft]:
        if body.system:
            self._drafts.append(Draft("system", "system", self._parts(body.system, "system")))
        last_user = max((index for index, turn in enumerate(body.messages) if turn.role == "user"), default=0)
        for index, turn in enumerate(body.messages):
            place = f"messages[{index}]"
            if turn.role == "user":
                self._user(turn, place)
            elif turn.role == "assistant":
                self._assistant(turn, place)
            else:
                parts = self._parts(turn.content, f"{place}.content")
                if turn.content and not (turn.clear_at == "next_user_message" and index < last_user):
                    self._drafts.append(Draft("system", place, parts))
        return self._drafts

    def _user(self, turn: Turn, place: str) -> None:
        """Results come first, since templates expect them right after their calls."""
        parts, drafts_before = list[Part](), len(self._drafts)
        for block, at in _blocks(turn.content, f"{place}.content"):
            if block.get("type") != "tool_result":
                parts += self._block(block, at)
                continue
            result = convert(block, ToolResult, at)
            draft = Draft("tool", place, self._parts(result.content or "", f"{at}.content"), call_id=result.tool_use_id)
            draft.marked = result.cache_control is not None
            if result.is_error:
                draft.parts.insert(0, Part("The call failed."))
            self._drafts.append(draft)
        if parts or len(self._drafts) == drafts_before:
            self._drafts.append(Draft("user", place, parts))

    def _assistant(self, turn: Turn, place: str) -> None:
        """Messages of the assistant that follow each other are one turn."""
        if not self._drafts or self._drafts[-1].role != "assistant":
            self._drafts.append(Draft("assistant", place))
        draft = self._drafts[-1]
        for block, at in _blocks(turn.content, f"{place}.content"):
            if block.get("type") == "thinking":
                thought = convert(block, ThinkingBlock, at)
                if text := thought.thinking or unpack_reasoning(thought.signature):
                    draft.thoughts.append(text)
            elif block.get("type") == "tool_use":
                use = convert(block, ToolUse, at)
                draft.calls.append(Call(use.name, use.input or {}, use.id))
                draft.marked |= use.cache_control is not None
            elif block.get("type") != "redacted_thinking":
                draft.parts += self._block(block, at)

    def _parts(self, content: Content, place: str) -> list[Part]:
        return [part for block, at in _blocks(content, place) for part in self._block(block, at)]

    def _block(self, block: dict[str, Any], place: str) -> list[Part]:
        """One part, unless it is a document with several."""
        match block.get("type"):
            case "text":
                parts = _texts(convert(block, TextBlock, place).text)
            case "image":
                parts = [Part("", image=_image(convert(block, ImageBlock, place).source, place))]
            case "document":
                check_depth(block, place)
                parts = self._document(convert(block, Document, place), place)
            case "search_result":
                found = convert(block, SearchResult, place)
                parts = _texts(found.title, found.source, *(passage.text for passage in found.content))
            case "tool_reference":
                parts = _texts(self._tools.load(convert(block, ToolReference, place).tool_name).text)
            case "tool_addition" | "tool_removal":
                parts = _texts(self._tools.change(convert(block, ToolChange, place), place).text)
            case kind:
                raise InputError(place, f"{TEXT_AND_IMAGES}, and not a block of type {str(kind)[:40]!r} here")
        *first, last = parts or [Part("")]
        return [*first, last._replace(marked=block.get("cache_control") is not None)]

    def _document(self, document: Document, place: str) -> list[Part]:
        source = document.source
        if source.type not in ("text", "content"):
            raise InputError(f"{place}.source", f"{TEXT_AND_IMAGES}, and not a source of type {source.type[:40]!r}")
        parts = self._parts(source.content or source.data or "", f"{place}.source.content")
        inner = [part._replace(marked=False) for part in parts if part.text or part.image]
        return _texts(document.title, document.context) + inner


def _texts(*texts: str | None) -> list[Part]:
    return [Part(text) for text in texts if text]


def _image(source: ImageSource, place: str) -> SentImage:
    if source.type == "base64" and source.data is not None:
        return SentImage(place, source.data, base64_start=0)
    if source.type == "url" and source.url is not None:
        return SentImage.of_url(source.url, place)
    raise InputError(f"{place}.source", "it needs the type base64 with data, or url with url; inferd keeps no files")


def _blocks(content: Content, place: str) -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(content, str):
        yield {"type": "text", "text": content}, place
    else:
        for index, block in enumerate(content):
            yield block, f"{place}[{index}]"
