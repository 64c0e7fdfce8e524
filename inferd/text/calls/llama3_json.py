"""Llama 3.1's calls: `{"name": "f", "parameters": {"a": 1}}`, as the whole answer or after `<|python_tag|>`.

Other JSON looks much the same, so without the tag only a tool's name and the key after it make a call.
"""

import json

from inferd.text.calls.cursor import Cursor, Reading, Sink
from inferd.text.calls.syntax import CallSyntax, copy_json_object
from inferd.text.grammars.lark import Lark
from inferd.text.grammars.schemas import Schema
from inferd.text.grammars.values import Values


def _heads(name: str) -> tuple[str, ...]:
    written = json.dumps(name, ensure_ascii=False)
    starts, keys = ("{", '{"type": "function", '), ("parameters", "arguments")
    return tuple(f'{start}"name": {written}, "{key}": ' for start in starts for key in keys)


def _read(cursor: Cursor, schema: Schema, sink: Sink) -> Reading[None]:
    yield from copy_json_object(cursor, sink)
    yield from cursor.expect("}")


def _grammar(lark: Lark, schema: Schema) -> str:
    return f'{Values(lark, schema).arguments()} "}}"'


SYNTAX = CallSyntax("<|python_tag|>", _heads, (), _read, _grammar, "; ", may_be_bare=True)
