"""A chat as its client sent it, in the terms of no API and no template."""

from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "developer", "user", "assistant", "tool"]
IMAGE_SIGN = "\udffe"  # A surrogate, which valid text never has.


def image_sign(index: int) -> str:
    """Stands for one of the conversation's images, within the content of a user's message or a tool's result."""
    return f"{IMAGE_SIGN}{index}{IMAGE_SIGN}"


class Call(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any]
    """An object, or the text that was sent for one, which may be broken."""
    id: str | None = None


class Message(Struct, frozen=True):
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    """Of the call whose result this is."""
    name: str | None = None
    marks: tuple[int, ...] = ()
    """Offsets into `content`, up to which the client expects later prompts to share everything."""


class TextGrammar(Struct, frozen=True):
    syntax: Literal["lark", "regex"]
    definition: str


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    as_sent: dict[str, Any] | None = None
    """The tool in the form that templates take, if it came in that form. Its key order then reaches the prompt."""
    grammars: dict[str, TextGrammar] = {}
    """For some of the strings that `parameters` lists, by their names. They are enforced, but not shown."""


class Conversation(Struct, frozen=True):
    messages: list[Message]
    tools: list[Tool] = []
    variables: dict[str, Any] = {}
    """For the template."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    forces_call: bool = False
    image_tokens: list[int] = []
    """How many tokens each image takes."""
