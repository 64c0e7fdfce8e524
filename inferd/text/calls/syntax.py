"""What a call syntax provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from inferd.text.grammars.lark import Lark
from inferd.text.grammars.schemas import Schema

Tools = Mapping[str, Schema]
"""The schema of each function's arguments, by its name."""


@dataclass(frozen=True)
class CallSyntax:
    open: str
    close: str
    separator: str
    """What stands between two calls."""
    parse: Callable[[str, Tools], tuple[str, dict[str, Any]]]
    """The name and arguments in the text between `open` and `close`. Raises `ValueError`."""
    grammar: Callable[[Lark, str, Schema], str]
    """An expression for that text, when the named function is called."""
    inner_markers: tuple[str, ...] = ()


def parse_object(text: str) -> dict[str, Any]:
    # Unlike the json module, msgspec refuses NaN, infinities and lone surrogates, which no client could read back.
    return msgspec.json.decode(text, type=dict[str, Any])
