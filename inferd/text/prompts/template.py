"""From a conversation to a prompt's tokens, and to the places where later prompts will resume."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from jinja2 import TemplateError
from msgspec.structs import replace

from inferd.errors import StartupError
from inferd.text.conversation import IMAGE_SIGN, Conversation, Message, Tool
from inferd.text.effort import Abandoned, current_effort
from inferd.text.errors import InputError
from inferd.text.markup import Markup, Thinking
from inferd.text.prompts import history
from inferd.text.prompts.declarations import flattened
from inferd.text.prompts.habits import Habits, Json
from inferd.text.prompts.images import ImageMarkup, Widened
from inferd.text.prompts.jinja import compile_template
from inferd.text.prompts.landmarks import (
    CONTINUE,
    SHARED_END,
    Places,
    landmark,
    last_index_in,
    take_out,
    with_landmarks,
)
from inferd.text.tokenizer import Tokenizer, TokenLimit

RENDER_CPU_S = 3.0
MAX_PROMPT_CHARS = 32 << 20
_OUTPUTS_BETWEEN_CHECKS = 64


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    thinking: Thinking
    resume_points: list[int]
    """A later prompt of this chat leaves this one somewhere within a generation prompt: the last one, or, once a new
    question makes the template drop a tool loop's thinking, the one after the last user message. Naming both ends of
    each keeps the last block boundary before the exact place, wherever that is."""
    shared_end: int
    """Other chats with the same system messages and tools share this many tokens."""
    marks: list[int]
    """The positions of the messages' marks, rounded down."""
    message_ends: list[int]
    """The position after each message of the conversation."""
    images: list[tuple[int, int]] = field(default_factory=list)
    """In the prompt's order: each image's index in the conversation, and the position of its first token."""

    def message_at(self, position: int) -> int:
        """The index of the message that a token belongs to. In the generation prompt, the number of messages."""
        return bisect_right(self.message_ends, position)


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        markup: Markup,
        image_ids: Sequence[int] = (),
        writes_frame: bool = True,
    ) -> None:
        """`image_ids` are the tokens that open, fill and close an image. A template writes all three, or the second."""
        self._tokenizer, self._control, self._markup = tokenizer, tokenizer.control, markup
        try:
            self._template = compile_template(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise StartupError(f"the chat template does not compile: {error}") from error
        self._reasoning = markup.reasoning if markup.reasoning and markup.reasoning.close in source else None
        self._habits = Habits.of(source, self._try)
        self._images = ImageMarkup.of(image_ids, writes_frame, tokenizer, self._try) if image_ids else None
        self.takes_images = self._images is not None

        def after_question(variables: Json, add_generation_prompt: bool = True) -> str:
            return self._try([{"role": "user", "content": "@a"}], None, variables, add_generation_prompt).partition(
                "@a"
            )[2]

        closing = after_question({}, add_generation_prompt=False)
        self._turn_end = found[0] if (found := self._control.pattern.search(closing)) else ""
        # For each value of `enable_thinking`, the tokens from a question's end to the prompt's.
        self._tails = {
            thinking: len(tokenizer.encode(after_question(variables))) - bool(self._turn_end)
            for thinking, variables in ((None, {}), *((on, {"enable_thinking": on}) for on in (True, False)))
        }
        self._generation_tokens = max(0, max(self._tails.values()) + bool(found) - len(tokenizer.encode(closing)))

    def prompt(
        self, conversation: Conversation, limit: TokenLimit, cache_salt: str = "", add_special_tokens: bool = False
    ) -> ChatPrompt:
        text, thinking, messages = self._text(conversation)
        images = self._images if conversation.image_tokens else None
        text, offsets, order = images.placed(text, messages) if images else (*take_out(text), [])
        question = next((last_index_in(each.content) for each in reversed(messages) if each.role == "user"), None)
        if conversation.continue_final_message and thinking == "over":
            if CONTINUE not in offsets:
                raise InputError("continue_final_message", "the chat template leaves out the final message")
            text = text[: offsets[CONTINUE]]
            offsets = {name: offset for name, offset in offsets.items() if offset <= len(text)}
        encoded = self._tokenizer.encode_pieces(text, add_special_tokens, cache_salt, limit)

        places, length = Places(text, offsets, encoded), len(encoded.ids)
        call_end = next(iter(self._markup.calls.other_markers), "")
        message_ends = places.message_ends(conversation.messages, self._turn_end, call_end)
        ends = {length}
        if question is not None and question < len(message_ends) - 1:
            switch = conversation.variables.get("enable_thinking")
            ends.add(min(length, message_ends[question] + self._tails[None if switch is None else bool(switch)]))
        marks = [places.before(name, self._tokenizer, cache_salt) for name in offsets if name.startswith("mark")]
        prompt = ChatPrompt(
            encoded.ids,
            thinking or self._markup.thinking_after(text),
            sorted(ends | {max(0, end - self._generation_tokens) for end in ends}),
            self._shared_end(conversation, places, message_ends, cache_salt),
            sorted(mark for mark in marks if mark is not None),
            message_ends,
        )
        if images is None:
            return prompt
        wide = Widened(prompt.tokens, images.token_id, [conversation.image_tokens[index] for index in order], limit)
        return ChatPrompt(
            wide.ids,
            prompt.thinking,
            wide.moved(prompt.resume_points),
            wide.moved([prompt.shared_end])[0],
            wide.moved(prompt.marks),
            wide.moved(message_ends),
            list(zip(order, wide.starts, strict=True)),
        )

    def _shared_end(self, conversation: Conversation, places: Places, message_ends: list[int], cache_salt: str) -> int:
        systems = history.count_leading_systems(conversation.messages)
        if not systems and not conversation.tools:
            return 0
        # Some templates put the tools into the first question, so its text's start is the place, not its turn's.
        position = places.before(SHARED_END, self._tokenizer, cache_salt)
        return position or (message_ends[systems - 1] if systems else 0)

    def _text(self, conversation: Conversation) -> tuple[str, Thinking | None, list[Message]]:
        """The prompt with its landmarks and escapes, where a continued reply begins, and the messages as mended."""
        messages, is_open = history.with_read_arguments(conversation.messages), False
        continues, variables = conversation.continue_final_message, conversation.variables
        if syntax := self._reasoning:
            last, is_open = history.with_own_reasoning(messages[-1], syntax, may_be_open=continues)
            messages = [*(history.with_own_reasoning(each, syntax, False)[0] for each in messages[:-1]), last]
        messages = with_landmarks(messages, history.count_leading_systems(messages))
        if is_open:
            reasoning = messages.pop().reasoning or ""
            variables = variables | {"enable_thinking": True}
        elif continues:
            messages[-1] = replace(messages[-1], content=messages[-1].content + landmark(CONTINUE))

        tools = list(map(_declared, conversation.tools))
        messages = history.mended(messages, self._habits, bool(tools))
        if not self._habits.knows_calls:
            messages = history.with_tools_as_text(messages, tools if conversation.forces_call else [])
        text = self._fill(messages, tools, variables, conversation.add_generation_prompt or is_open)
        if syntax and is_open:
            # This is the prompt that the model had when it wrote that reasoning.
            opening = "" if self._markup.thinking_after(text) == "open" else f"{syntax.open}{syntax.label}\n"
            return text + opening + self._control.escape(reasoning), "resumed" if reasoning else "open", messages
        return text, "over" if continues else None, messages

    def _fill(self, messages: list[Message], tools: list[Json], variables: Json, add_generation_prompt: bool) -> str:
        """Gives the template what users wrote, escaped."""
        habits, escape_within = self._habits, self._control.escape_within
        if "reasoning_effort" in variables:
            variables = variables | {"reasoning_effort": habits.nearest_effort(variables["reasoning_effort"])}
        written, tag = list(map(self._written, messages)), self._markup.calls.open
        # Where a template writes the text after the calls and their results, the text is put in afterwards.
        before_calls: list[str] = []
        if habits.text_beside_call == "after" and tag in self._control.texts:
            for message in written:
                if calls := message.get("tool_calls"):
                    before_calls += [message["content"].strip(), *[""] * (len(calls) - 1)]
                    message["content"] = ""
        tools = escape_within(tools if habits.shows_references else flattened(tools))
        text = self._render(written, tools or None, escape_within(variables), add_generation_prompt)
        first, *parts = text.rsplit(tag, len(before_calls))
        return first + "".join(f"{said}{tag}{part}" for said, part in zip(before_calls, parts, strict=False))

    def _written(self, given: Message) -> Json:
        escape = self._control.escape
        message: Json = {"role": given.role, "content": escape(given.content)}
        if self._images and IMAGE_SIGN in given.content:
            message["content"] = self._images.content(given.role, message["content"])
        if given.reasoning is not None:
            message["reasoning"] = message["reasoning_content"] = escape(given.reasoning)
        if given.name is not None:
            message["name"] = escape(given.name)
        if given.call_id is not None:
            message["tool_call_id"] = escape(given.call_id)
        if given.calls:
            functions = [(call.id, {"name": call.name, "arguments": call.arguments}) for call in given.calls]
            calls = [{"id": id, "type": "function", "function": function} for id, function in functions]
            message["tool_calls"] = self._control.escape_within(calls)
        return message

    def _render(self, messages: list[Json], tools: list[Json] | None, variables: Json, add_prompt: bool) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": add_prompt}
        outputs = self._template.generate({"documents": None} | self._tokenizer.named_tokens | variables | own)
        effort, deadline_s = current_effort(), time.thread_time() + RENDER_CPU_S
        texts, chars = [], 0
        try:
            while batch := list(islice(outputs, _OUTPUTS_BETWEEN_CHECKS)):
                texts += batch
                effort.check()
                if (chars := chars + sum(map(len, batch))) > MAX_PROMPT_CHARS or time.thread_time() > deadline_s:
                    raise TemplateError(f"it may take {RENDER_CPU_S:.0f} s and write {MAX_PROMPT_CHARS} characters")
        except Abandoned:
            raise
        except Exception as error:  # A template is a program, and fails in all of Python's ways.
            cause = self._control.unescape(take_out(str(error))[0])[:500]
            raise InputError("messages", f"the chat template refuses them: {cause}") from error
        return "".join(texts)

    def _try(self, messages: list[Json], tools: list[Json] | None, variables: Json, add_prompt: bool = True) -> str:
        try:
            return self._render(messages, tools, variables, add_prompt)
        except InputError:
            return ""


def _declared(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return tool.as_sent or {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
