r"""Qwen3.5's calls: `<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>`.

Strings stand bare, so only the schema tells the number 1 from the string "1". What this syntax cannot restrict, such as
a string with a pattern, is written as JSON.
"""

import json
import re
from typing import Any

import msgspec

from inferd.text.calls.syntax import CallSyntax, Tools, parse_object
from inferd.text.grammars.lark import Lark, either
from inferd.text.grammars.schemas import Node, Schema, is_anything, is_constant, members, string_lengths

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_KEY = re.compile(r"<parameter=([^>\n]+)>\n?")
_VALUE_END = re.compile(r"\n?</parameter>\s*(?=<parameter=|\Z)")
_END = "\n</parameter>\n"
# Qwen3.5's template prints these as Python does, and Qwen3.6's as JSON.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def _parse(text: str, tools: Tools) -> tuple[str, dict[str, Any]]:
    if not (function := _FUNCTION.fullmatch(text.strip())):
        raise ValueError("no function")
    name, body = function[1], function[2].strip()
    if body.startswith("{"):
        return name, parse_object(body)
    schema = tools.get(name) or Schema({})
    known = members(schema.root)
    nodes, others = (known.required | known.optional, known.others) if known else ({}, True)
    arguments, position = {}, 0
    while position < len(body):
        if not (key := _KEY.match(body, position)) or not (end := _VALUE_END.search(body, key.end())):
            raise ValueError("a broken parameter")
        arguments[key[1]] = _typed(body[key.end() : end.start()], schema.variants(nodes.get(key[1], others)))
        position = end.end()
    return name, arguments


def _typed(text: str, variants: list[Node]) -> Any:
    if any(variant.get("const") == text for variant in variants):
        return text
    try:
        value = _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        bare = not variants or any(is_anything(variant) or string_lengths(variant) for variant in variants)
        return text if bare else value
    types = {variant.get("type") or _TYPE_NAMES.get(type(variant.get("const", ""))) for variant in variants}
    fits = _TYPE_NAMES[type(value)] in types or (type(value) is int and "number" in types)
    return value if fits or "string" not in types else text


def _grammar(lark: Lark, name: str, schema: Schema) -> str:
    def value(node: object) -> str:
        variants = schema.variants(node)
        if any(is_anything(variant) or string_lengths(variant) == (0, None) for variant in variants):
            return lark.text_through(_END)
        return either(_variant(lark, schema, variant) for variant in variants)

    known = members(schema.root)
    if known and all(_KEY.fullmatch(_key(key)) for key in known.required | known.optional):
        body = lark.members(known, _key, r"/<parameter=[^>\n]+>\n/", value, "")
    else:
        body = lark.json(schema, schema.root) + r' "\n"'
    head, tail = lark.literal(f"\n<function={name}>\n"), lark.literal("</function>\n")
    return f"{head} {body} {tail}"


def _key(name: str) -> str:
    return f"<parameter={name}>\n"


def _variant(lark: Lark, schema: Schema, variant: Node) -> str:
    if lengths := string_lengths(variant):
        return lark.text_through(_END, lengths)
    if is_constant(variant):
        constants = [variant["const"]]
    elif variant.get("type") in ("boolean", "null"):
        constants = [True, False] if variant["type"] == "boolean" else [None]
    else:
        return f"{lark.json(schema, variant)} {lark.literal(_END)}"
    texts = [c if isinstance(c, str) else json.dumps(c, ensure_ascii=False) for c in constants]
    texts += [word for word, meaning in _PYTHON_WORDS.items() if any(c is meaning for c in constants)]
    return either(lark.literal(text + _END) for text in texts)


SYNTAX = CallSyntax("<tool_call>", "</tool_call>", "\n", _parse, _grammar)
