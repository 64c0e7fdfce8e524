"""What a reply consists of, in the order in which the model writes it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    start: int = field(default=0, compare=False)
    """The characters of the reply before it, markup included."""


@dataclass(frozen=True, slots=True)
class CallBegun:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next fragment of the open call's JSON. The fragments make a valid object if `CallEnded` follows them."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """A call that is cut off has none."""


Event = Reasoning | Text | CallBegun | Arguments | CallEnded
