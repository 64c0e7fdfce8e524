"""What a call syntax provides, and the ways of reading and writing JSON that several share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from inferd.text.calls.cursor import Cursor, Reading, Sink
from inferd.text.grammars.lark import Lark
from inferd.text.grammars.schemas import Schema

Tools = Mapping[str, Schema]
"""The schema of each function's arguments, by its name."""


@dataclass(frozen=True)
class CallSyntax:
    """A call is `open`, a head that names the function, and its arguments up to the call's end."""

    open: str
    heads: Callable[[str], tuple[str, ...]]
    """The ways to write the head for a name. The template's own is the first."""
    triggers: tuple[str, ...]
    """After `open`, these commit the model to a call, as a whole head does. Before other text `open` is a mention."""
    read: Callable[[Cursor, Schema, Sink], Reading[None]]
    """Reads from the head's end to the call's, and gives the sink the arguments as JSON. Raises `BrokenCallError`."""
    grammar: Callable[[Lark, Schema], str]
    """An expression for that text."""
    separator: str
    """What stands between two calls."""
    other_markers: tuple[str, ...] = ()
    study: Callable[[Schema], object] = lambda schema: None
    """What `read` derives from a schema. That is done ahead, since replies are read on the loop that all share."""
    may_be_bare: bool = False
    """Calls that begin the answer need no `open`, and nothing follows calls."""


def escaping(sink: Sink) -> Sink:
    """A sink for the text within a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])


def copy_json_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    """The cursor stands after the opening quote."""
    sink('"')
    while (yield from cursor.until(('"', "\\"), sink)) == "\\":
        sink("\\" + cursor.spelled((yield from cursor.character())))
    sink('"')


def copy_json_object(cursor: Cursor, sink: Sink) -> Reading[None]:
    sink((yield from cursor.expect("{")))
    depth = 1
    while depth:
        if (stop := (yield from cursor.until('"{}', sink))) == '"':
            yield from copy_json_string(cursor, sink)
        else:
            sink(stop or "")
            depth += 1 if stop == "{" else -1
