r"""Qwen3's calls: `<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>`."""

import json
from typing import Any

from inferd.text.calls.cursor import Cursor, Reading, Sink
from inferd.text.calls.syntax import CallSyntax, copy_json_object
from inferd.text.grammars.lark import Lark
from inferd.text.grammars.schemas import Schema
from inferd.text.grammars.values import Values

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def write_call(name: str, arguments: Any) -> str:
    return f"{_OPEN}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{_CLOSE}"


def _heads(name: str) -> tuple[str, ...]:
    head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return f"\n{head}", head


def _read(cursor: Cursor, schema: Schema, sink: Sink) -> Reading[None]:
    yield from copy_json_object(cursor, sink)
    yield from cursor.expect("}")
    yield from cursor.expect(cursor.marker(_CLOSE))


def _grammar(lark: Lark, schema: Schema) -> str:
    return rf"{Values(lark, schema).arguments()} /\}}\n?/ {lark.marker(_CLOSE)}"


SYNTAX = CallSyntax(_OPEN, _heads, ("\n{",), _read, _grammar, "\n", (_CLOSE,))
