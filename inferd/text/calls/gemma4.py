"""Gemma 4's calls: `<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,true]}<tool_call|>`.

Keys stand bare and strings have no escapes. An object of a strict schema that this syntax cannot restrict, such as one
with `patternProperties`, is written as JSON.
"""

import json
import re

from inferd.text.calls.cursor import BrokenCallError, Cursor, Reading, Sink
from inferd.text.calls.syntax import CallSyntax, copy_json_string, escaping
from inferd.text.grammars.dialects import Node, rewritten
from inferd.text.grammars.lark import Lark, either, quote
from inferd.text.grammars.schemas import Schema, Shape
from inferd.text.grammars.values import Values

_QUOTE, _CLOSE = '<|"|>', "<tool_call|>"
_MAX_ODD_KEYS = 256
_SPACE = " \t\r\n"
# A colon belongs to a key if what follows it cannot begin a value.
_AFTER_INNER_COLON = r"[\/_a-eg-mo-su-zA-MO-Z]"
_KEY_REST = r"[^\n:{}<]*"
_BARE_KEY = rf'[^ \t\r\n:,{{}}\]"<]{_KEY_REST}(:{_AFTER_INNER_COLON}{_KEY_REST})*'


def _read(cursor: Cursor, schema: Schema, sink: Sink) -> Reading[None]:
    odd_keys = schema.derived(_odd_keys)
    sink((yield from cursor.expect("{")))
    closers, is_first = ["}"], True
    while closers:
        if (yield from cursor.take(closers[-1], after=_SPACE)):
            sink(closers.pop())
            is_first = False
            continue
        if not is_first:
            yield from cursor.expect(",")
            sink(", ")
        if closers[-1] == "}":
            yield from _read_key(cursor, odd_keys, sink)
        opener = yield from cursor.take("{[", after=_SPACE)
        is_first = opener is not None
        if opener:
            sink(opener)
            closers.append("}" if opener == "{" else "]")
        elif not (yield from _read_string(cursor, sink)):
            yield from _read_word(cursor, sink)
    yield from cursor.expect(cursor.marker(_CLOSE))


def _odd_keys(schema: Schema) -> set[str]:
    """The schema's keys whose end only the schema tells, each with its colon."""
    found: set[str] = set()

    def note(node: Node) -> Node:
        names = Shape("object", (node,)).members().listed
        found.update(f"{name}:" for name in names if not re.fullmatch(_BARE_KEY, name))
        return node

    rewritten(schema.root, note)
    return set(sorted(found)[:_MAX_ODD_KEYS])


def _read_key(cursor: Cursor, odd_keys: set[str], sink: Sink) -> Reading[None]:
    if key := (yield from cursor.take(odd_keys)):
        sink(json.dumps(key[:-1], ensure_ascii=False))
    elif (yield from _read_string(cursor, sink)):
        yield from cursor.expect(":")
    else:
        key = yield from cursor.text_until(":")
        while re.fullmatch(_AFTER_INNER_COLON, (yield from cursor.peek())):
            key += ":" + (yield from cursor.text_until(":"))
        sink(json.dumps(key, ensure_ascii=False))
    sink(": ")


def _read_string(cursor: Cursor, sink: Sink) -> Reading[bool]:
    yield from cursor.skip(_SPACE)
    opening = yield from cursor.take((cursor.marker(_QUOTE), '"'))
    if opening == '"':
        yield from copy_json_string(cursor, sink)
    elif opening:
        sink('"')
        yield from cursor.until((opening,), escaping(sink))
        sink('"')
    return opening is not None


def _read_word(cursor: Cursor, sink: Sink) -> Reading[None]:
    word = ""
    while re.fullmatch(r"[\w.+-]", (yield from cursor.peek())):
        word += yield from cursor.character()
    if not word:
        raise BrokenCallError
    sink("null" if word == "None" else word)


class _Values(Values):
    comma = '","'
    # Earlier templates print null as Python does.
    words = Values.words | {None: ("null", "None")}

    def string(self, shape: Shape) -> str:
        return f"{self.lark.marker(_QUOTE)} {self.lark.through(self.bare_text(shape, [_QUOTE]), _QUOTE)}"

    def key(self, name: str) -> str:
        return quote(f"{name}:")

    def other_key(self, listed: list[str]) -> str:
        bare = self.but(f"/{_BARE_KEY}:/", [f"{name}:" for name in listed])
        return bare if listed else either([bare, f'{self.string(Shape("string"))} ":"'])


def _grammar(lark: Lark, schema: Schema) -> str:
    return f"{_Values(lark, schema).arguments()} {lark.marker(_CLOSE)}"


def _heads(name: str) -> tuple[str, ...]:
    return (f"call:{name}",)


SYNTAX = CallSyntax("<|tool_call>", _heads, ("call:",), _read, _grammar, "", (_CLOSE, _QUOTE), _odd_keys)
