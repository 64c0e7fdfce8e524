"""Gemma 4's calls: `<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,true]}<tool_call|>`.

Keys stand bare and strings have no escapes. What this syntax cannot restrict, such as a string with a pattern, is
written as JSON.
"""

import json
import re
from typing import Any

import msgspec

from inferd.text.calls.syntax import CallSyntax, Tools
from inferd.text.grammars.lark import Lark, either
from inferd.text.grammars.schemas import Node, Schema, is_anything, is_constant, is_plain, members, string_lengths

_QUOTE = '<|"|>'
_BARE_KEY = r'[^\s:,{}\[\]"<][^:,{}\[\]"<]*'
_STRING = rf'{re.escape(_QUOTE)}(?P<raw>.*?){re.escape(_QUOTE)}|(?P<json>"(?:[^"\\]|\\.)*+")'
_HEAD = re.compile(r"\s*call:([^\s{]+)")
_KEY = re.compile(rf"\s*(?>{_STRING}|(?P<bare>{_BARE_KEY}))\s*:", re.DOTALL)
_VALUE = re.compile(rf"\s*(?:{_STRING}|(?P<open>[{{\[])|(?P<word>[\w.+-]+))", re.DOTALL)
_PUNCTUATION = re.compile(r"\s*([,}\]]?)")
_EVERY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self.text, self.position)):
            raise ValueError(f"unexpected text at {self.position}")
        self.position = match.end()
        return match

    def value(self) -> Any:
        match = self.take(_VALUE)
        if not match["open"]:
            return _scalar(match)
        close = "}" if match["open"] == "{" else "]"
        items: list[Any] = []
        mark = self.take(_PUNCTUATION)[1]
        while mark != close:
            if mark != ("," if items else ""):
                raise ValueError(f"unexpected text at {self.position}")
            items.append((_scalar(self.take(_KEY)), self.value()) if close == "}" else self.value())
            mark = self.take(_PUNCTUATION)[1]
        return dict(items) if close == "}" else items


def _scalar(match: re.Match[str]) -> Any:
    text = match[match.lastgroup or 0]
    return msgspec.json.decode(text) if match.lastgroup in ("json", "word") else text


def _parse(text: str, tools: Tools) -> tuple[str, dict[str, Any]]:
    reader = _Reader(text.rstrip())
    name, arguments = reader.take(_HEAD)[1], reader.value()
    if not isinstance(arguments, dict) or reader.position < len(reader.text):
        raise ValueError("a call has one object of arguments")
    return name, arguments


def _grammar(lark: Lark, name: str, schema: Schema) -> str:
    def value(node: object) -> str:
        variants = schema.variants(node)
        if any(map(is_anything, variants)):
            variants = schema.variants(_EVERY_TYPE)
        if not variants:
            return ""
        return lark.rule((name, json.dumps(variants)), lambda: either(map(written, variants)))

    def written(variant: Node) -> str:
        if lengths := string_lengths(variant):
            return f"{lark.literal(_QUOTE)} {lark.text_through(_QUOTE, lengths)}"
        if is_constant(variant) and isinstance(variant["const"], str):
            return lark.literal(_QUOTE + variant["const"] + _QUOTE)
        if known := members(variant):
            return '"{" ' + lark.members(known, _key, f"/{_BARE_KEY}:/", value, ",") + ' "}"'
        if is_plain(variant, "array", "items", "minItems", "maxItems"):
            fewest, most = int(variant.get("minItems", 0)), variant.get("maxItems")
            if most != 0 and not isinstance(variant.get("items"), list) and (item := value(variant.get("items", True))):
                items = f'{item} ("," {item}){{{max(0, fewest - 1)},{"" if most is None else int(most) - 1}}}'
                return f'"[" ({items if most != 1 else item}){"" if fewest else "?"} "]"'
        return lark.json(schema, variant)

    return f"{lark.literal(f'call:{name}')} {written(schema.root)}"


def _key(name: str) -> str:
    return f"{name if re.fullmatch(_BARE_KEY, name) else json.dumps(name, ensure_ascii=False)}:"


SYNTAX = CallSyntax("<|tool_call>", "<tool_call|>", "", _parse, _grammar, inner_markers=(_QUOTE,))
