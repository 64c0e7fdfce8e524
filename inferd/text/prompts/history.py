"""Mends the histories that agents send, as far as a template needs it. What it can take reaches it unchanged."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from inferd.text.calls.hermes import write_call
from inferd.text.conversation import Call, Message
from inferd.text.errors import InputError
from inferd.text.markup import ReasoningSyntax
from inferd.text.nesting import check_depth
from inferd.text.prompts.habits import Habits, Json

MAX_ARGUMENT_VALUES = 500_000
_MISSING_QUESTION = Message("user", "Continue.")


def with_read_arguments(messages: list[Message]) -> list[Message]:
    """Makes every past call's arguments an object. Those that are none are kept as text, for the model to see."""
    texts = [call.arguments for message in messages for call in message.calls if isinstance(call.arguments, str)]
    # Decoding makes an object of each value, and no other thread can run meanwhile.
    if sum(text.count(sign) for text in texts for sign in ",[{") > MAX_ARGUMENT_VALUES:
        raise InputError("messages", f"past calls may have {MAX_ARGUMENT_VALUES} commas and opening brackets in all")
    return [replace(each, calls=tuple(map(_read_arguments, each.calls))) if each.calls else each for each in messages]


def _read_arguments(call: Call) -> Call:
    value: Any = call.arguments
    with suppress(msgspec.DecodeError, RecursionError, InputError):
        for _ in range(2):  # Some clients encode the JSON twice.
            value = msgspec.json.decode(value.strip() or "null") if isinstance(value, str) else value
        if isinstance(value, dict | None):
            check_depth(value, "")
            return replace(call, arguments=value or {})
    if not isinstance(call.arguments, str):
        check_depth(call.arguments, "messages")
    return replace(call, arguments={"invalid_arguments": call.arguments})


def with_own_reasoning(message: Message, syntax: ReasoningSyntax, may_be_open: bool) -> tuple[Message, bool]:
    """Takes reasoning out of a text that begins with it. Also says whether the message ends within its reasoning."""
    opening, text = syntax.open + syntax.label, message.content
    if message.role != "assistant":
        return message, False
    if message.reasoning is not None or not text.lstrip().startswith(opening):
        return message, may_be_open and bool(message.reasoning) and not (text or message.calls)
    reasoning, closed, content = text.lstrip().removeprefix(opening).lstrip("\n").partition(syntax.close)
    if not closed and not may_be_open:
        return message, False
    content = content.lstrip("\n")
    marks = tuple(max(0, mark - len(text) + len(content)) for mark in message.marks)
    reasoning = reasoning.rstrip("\n") if closed else reasoning
    return replace(message, content=content, reasoning=reasoning, marks=marks), not closed


def mended(messages: list[Message], habits: Habits, has_tools: bool) -> list[Message]:
    leading = messages[: count_leading_systems(messages)]
    rest = messages[len(leading) :]
    if not (habits.takes_stray_results and habits.takes_late_system):
        rest = list(_results_after_calls(rest, habits))
    if rest and rest[0].role == "tool" and not leading:
        rest[0] = _as_question(rest[0])  # Templates open a turn for a result only after another message.
    rest = _placed_systems(rest, habits)
    if habits.knows_calls and habits.text_beside_call == "lost":
        rest = [part for message in rest for part in _text_apart(message)]
    if not habits.takes_parallel_calls:
        rest = list(_one_call_at_a_time(rest))
    roles = [message.role for message in rest]
    if (habits.needs_user and "user" not in roles) or (habits.needs_user_first and has_tools and roles[:1] != ["user"]):
        rest.insert(0, _MISSING_QUESTION)
    return _merged_systems(leading, habits) + rest


def count_leading_systems(messages: list[Message]) -> int:
    return sum(1 for _ in takewhile(_is_system, messages))


def _is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def _joined(messages: list[Message]) -> Message:
    return replace(messages[0], content="\n\n".join(message.content for message in messages))


def _merged_systems(leading: list[Message], habits: Habits) -> list[Message]:
    """A developer's message is part of the system's."""

    def is_merged(message: Message) -> bool:
        return not habits.takes_late_system or "developer" in (message.role, leading[0].role)

    merged = [*leading[:1], *takewhile(is_merged, leading[1:])]
    first = [_joined(merged)] if merged else []
    return [replace(message, role="system") for message in first + leading[len(merged) :]]


def _placed_systems(messages: list[Message], habits: Habits) -> list[Message]:
    """A late system message stays where it is, since moving it to the top would change the whole cached prefix."""
    placed: list[Message] = []
    for is_system, run in groupby(messages, _is_system):
        if not is_system:
            placed += run
        elif not habits.takes_late_system and placed[-1].role == "tool":
            # As a user's message it would end the tool loop, whose reasoning the template would then drop.
            placed[-1] = _joined([placed[-1], *run])
        else:
            placed += [replace(message, role="system" if habits.takes_late_system else "user") for message in run]
    return placed


def _results_after_calls(messages: list[Message], habits: Habits) -> Iterator[Message]:
    """Lets results go ahead of the messages that came between them and their calls."""
    calls: dict[str | None, Call] = {}
    waiting: list[Message] = []
    for message in messages:
        if message.role == "tool" and habits.takes_stray_results:
            yield message
        elif message.role == "tool" and calls and (message.call_id in calls or not waiting):
            # A result whose id names no call still needs a function's name.
            is_named = message.name or message.call_id in calls
            yield message if is_named else replace(message, name=next(iter(calls.values())).name)
        elif calls and (_is_system(message) or (message.role == "user" and not habits.takes_stray_results)):
            waiting.append(message)
        else:
            yield from waiting
            yield _as_question(message) if message.role == "tool" else message
            calls, waiting = {call.id: call for call in message.calls}, []
    yield from waiting


def _as_question(result: Message) -> Message:
    return Message("user", f"Result of {result.name or 'a tool call'}:\n{result.content}")


def _text_apart(message: Message) -> list[Message]:
    if message.calls and message.content.strip():
        return [replace(message, calls=()), replace(message, content="", reasoning=None)]
    return [message]


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(message.calls) <= 1:
            yield message
            continue
        start, order = index, {call.id: place for place, call in enumerate(message.calls)}
        while index < len(messages) and messages[index].role == "tool":
            index += 1
        results = sorted(messages[start:index], key=lambda result: order.get(result.call_id, len(order)))
        for place, call in enumerate(message.calls):
            yield Message("assistant", calls=(call,)) if place else replace(message, calls=(call,))
            yield from results[place : place + 1]
        yield from results[len(message.calls) :]


def with_tools_as_text(messages: list[Message], tools: list[Json]) -> list[Message]:
    """For a template that knows no tools: past calls, and the tools to be called now, become ordinary text."""

    def spelled(message: Message) -> Message:
        texts = [message.content, *(write_call(call.name, call.arguments) for call in message.calls)]
        return replace(message, content="\n".join(filter(None, texts)), calls=())

    messages = [spelled(message) if message.calls else message for message in messages]
    if not tools:
        return messages
    listing = "\n".join(json.dumps(tool.get("function"), ensure_ascii=False) for tool in tools)
    system, rest = (messages[0], messages[1:]) if messages[0].role == "system" else (Message("system"), messages)
    content = f"{system.content}\n\nAnswer by calling one of these functions:\n{listing}".lstrip()
    return [replace(system, content=content), *rest]
