r"""Qwen3's calls: `<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>`."""

import json
from typing import Any

from inferd.text.calls.syntax import CallSyntax, Tools, parse_object
from inferd.text.grammars.lark import Lark
from inferd.text.grammars.schemas import Schema


def write_call(name: str, arguments: Any) -> str:
    return f"{SYNTAX.open}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{SYNTAX.close}"


def _parse(text: str, tools: Tools) -> tuple[str, dict[str, Any]]:
    call = parse_object(text)
    name, arguments = call.get("name"), call.get("arguments", {})
    if isinstance(arguments, str):
        arguments = parse_object(arguments)
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return name, arguments


def _grammar(lark: Lark, name: str, schema: Schema) -> str:
    head, tail = lark.literal(f'\n{{"name": {json.dumps(name)}, "arguments": '), lark.literal("}\n")
    return f"{head} {lark.json(schema, schema.root)} {tail}"


SYNTAX = CallSyntax("<tool_call>", "</tool_call>", "\n", _parse, _grammar)
