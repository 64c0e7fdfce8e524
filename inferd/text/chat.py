"""From a chat's messages to a prompt's tokens, and to the places where later prompts will resume."""

import threading
from dataclasses import dataclass
from typing import Any

import msgspec
from jinja2 import TemplateError

from inferd.errors import StartupError
from inferd.text.errors import InputError
from inferd.text.jinja import compile_template
from inferd.text.tokenizer import Tokenizer

_REMEMBERED_CHATS = 4096
_CONTINUE_HERE = "\ue000continue\ue000"

Message = dict[str, Any]


class Chat(msgspec.Struct, frozen=True):
    """What a template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    tokens: list[int]
    resume_points: list[int]


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.source = source
        self._tokenizer = tokenizer
        try:
            self._template = compile_template(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise StartupError(f"the chat template does not compile: {error}") from error
        self._generation_prompt_tokens = max(self._measure_generation_prompt(thinking) for thinking in (True, False))
        self._lengths: dict[int, int] = {}
        self._lock = threading.Lock()

    def render(self, chat: Chat) -> str:
        messages = chat.messages
        if chat.continue_final_message:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CONTINUE_HERE}]
        own = {"messages": messages, "tools": chat.tools, "add_generation_prompt": chat.add_generation_prompt}
        try:
            text = self._template.render({"documents": None} | self._tokenizer.named_tokens | chat.variables | own)
        except Exception as error:  # A template is a program, and fails in all of Python's ways.
            raise InputError("messages", f"the chat template refuses them: {str(error)[:500]}") from error
        if chat.continue_final_message:
            text, found, _ = text.rpartition(_CONTINUE_HERE)
            if not found:
                raise InputError("continue_final_message", "the chat template leaves out the final message")
        return text

    def prompt(self, chat: Chat, limit: int, cache_salt: str = "", add_special_tokens: bool = False) -> ChatPrompt:
        """A later prompt leaves this one somewhere within a generation prompt: the last one, or, once a new question
        makes the template drop a tool loop's thinking, the one after the last user message. Naming both ends of each
        keeps the last block boundary before the exact place, wherever that is."""
        text = self.render(chat)
        self._tokenizer.refuse_overlong(text, limit, "messages")
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, cache_salt=cache_salt)
        ends = {len(tokens), min(len(tokens), self._length_at_last_question(chat, len(tokens), cache_salt))}
        points = ends | {max(0, end - self._generation_prompt_tokens) for end in ends}
        return ChatPrompt(text, tokens, sorted(points))

    def _length_at_last_question(self, chat: Chat, whole_tokens: int, cache_salt: str) -> int:
        """The length of the prompt that ended with the last user message. Each round of a tool loop asks again."""
        count = next((i for i in range(len(chat.messages), 0, -1) if chat.messages[i - 1]["role"] == "user"), 0)
        head = Chat(chat.messages[:count], chat.tools, chat.variables)
        key = hash((cache_salt, msgspec.json.encode(head)))
        length = whole_tokens if count in (0, len(chat.messages)) else self._lengths.get(key)
        if length is None:
            length = len(self._tokenizer.encode(self.render(head), cache_salt=cache_salt))
        with self._lock:
            self._lengths[key] = length
            if len(self._lengths) > _REMEMBERED_CHATS:
                del self._lengths[next(iter(self._lengths))]
        return length

    def _measure_generation_prompt(self, thinking: bool) -> int:
        question, variables = [{"role": "user", "content": "a"}], {"enable_thinking": thinking}
        try:
            texts = [self.render(Chat(question, None, variables, add)) for add in (True, False)]
        except InputError:
            return 0
        return max(0, len(self._tokenizer.encode(texts[0])) - len(self._tokenizer.encode(texts[1])))
