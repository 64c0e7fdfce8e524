r"""Qwen3.5's calls: `<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>`.

Strings stand bare, so only the schema tells the number 1 from the string "1". They have no escapes either: a value ends
at the first line `</parameter>` that is followed by another parameter or by the call's end. Arguments of a strict
schema that this syntax cannot restrict, such as a choice between objects, are written as one JSON object.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from inferd.text.calls.cursor import Cursor, Reading, Sink
from inferd.text.calls.syntax import CallSyntax, copy_json_object, escaping
from inferd.text.grammars.lark import ANY_TEXT, Lark, containing, either, quote
from inferd.text.grammars.schemas import Members, Parts, Schema, Shape, kind_of
from inferd.text.grammars.values import Values, has_all, has_required, noting

_CLOSE = "</tool_call>"
_KEY, _KEY_END, _VALUE_END = "<parameter=", ">\n", "\n</parameter>\n"
_FUNCTION_ENDS = ("</function>\n", "</function>")
_ENDS = [_VALUE_END + tag for tag in (_KEY, *(end + _CLOSE for end in _FUNCTION_ENDS))]
# A tag that cannot follow yet is masked at the character where it parts from the one that can, which the model is so
# led to. Otherwise the tag would become part of the value.
_EARLY_END = either([containing([_VALUE_END + "</"]), f"{ANY_TEXT} {quote(_VALUE_END.rstrip())}"])
_LATE_KEY = containing([_VALUE_END + "<p"])
# Qwen3.5's template prints these as Python does, and Qwen3.6's as JSON.
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_NUMBER_SO_FAR = re.compile(r"[-+.eE0-9]{0,400}")


def _members(schema: Schema, for_types: bool = False) -> Members:
    """A choice between objects becomes one object that allows them all. An object that does not list a name may let
    it be anything, which would hide its type, so `for_types` asks only those that list it."""
    objects = schema.objects()
    each = [shape.members() for shape in objects]
    if len(objects) == 1:
        return each[0]
    required = [name for name in each[0].required if all(name in members.required for members in each)]

    def any_of(name: str | None) -> Parts:
        listing = [shape for shape, members in zip(objects, each, strict=True) if name in members.listed]
        asked = listing if for_types and listing else objects
        return ({"anyOf": [{"allOf": list(shape.member(name))} for shape in asked]},)

    names = dict.fromkeys([*required, *(name for members in each for name in members.listed)])
    return Members({name: any_of(name) for name in names}, required, any_of(None))


def _typed_members(schema: Schema) -> Members:
    return _members(schema, for_types=True)


def _read(cursor: Cursor, schema: Schema, sink: Sink) -> Reading[None]:
    ends = [end + cursor.marker(_CLOSE) for end in _FUNCTION_ENDS]
    if (yield from cursor.peek()) == "{":
        yield from copy_json_object(cursor, sink)
        yield from cursor.expect(*ends)
        return
    members, comma = schema.derived(_typed_members), ""
    # Where the masks cannot stop an early end, they take it as part of the value.
    missing = set(members.required if schema.strict else ())
    sink("{")
    tag: str | None = yield from cursor.expect(_KEY, *ends)
    while tag and tag.endswith(_KEY):
        key = yield from cursor.text_until(_KEY_END)
        sink(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        value = _Value(schema.shapes(members.listed.get(key, members.others)), sink)
        missing.discard(key)
        tag = yield from cursor.until([_VALUE_END + tag for tag in (_KEY, *(() if missing else ends))], value.add)
        value.end()
        comma = ", "
    sink("}")


class _Value:
    """Passes a value on as JSON, and holds it back only while its type is in doubt."""

    def __init__(self, shapes: list[Shape], sink: Sink) -> None:
        self._shapes = shapes
        self._kinds = {shape.kind for shape in shapes}
        self._sink = sink
        self._held = ""
        self._pass_on: Sink | None = None
        self._closing = ""

    def add(self, text: str) -> None:
        if self._pass_on is None:
            self._held = text = self._held + text
            self._decide()
        if self._pass_on is not None:
            self._pass_on(text)

    def end(self) -> None:
        self._sink(self._closing if self._pass_on else json.dumps(self._typed(), ensure_ascii=False))

    def _decide(self) -> None:
        text = self._held
        if {"[": "array", "{": "object"}.get(text[0]) in self._kinds:
            if "string" not in self._kinds:
                self._pass_on = self._sink
        elif self._kinds <= {"string"} or not (
            _NUMBER_SO_FAR.fullmatch(text) or any(word.startswith(text) for word in _WORDS)
        ):
            self._sink('"')
            self._pass_on, self._closing = escaping(self._sink), '"'

    def _typed(self) -> Any:
        text = self._held
        if any(text in (shape.constants or ()) for shape in self._shapes):
            return text
        try:
            value = _WORDS[text] if text in _WORDS else msgspec.json.decode(text)
        except (ValueError, RecursionError):
            return text
        kinds = {kind_of(value), "number"} if kind_of(value) == "integer" else {kind_of(value)}
        fits = any(shape.kind in kinds and value in (shape.constants or [value]) for shape in self._shapes)
        return value if fits or "string" not in self._kinds else text


class _Parameters:
    """The grammar of a call's parameters. A rule's bits tell which are written, and so which tags may follow."""

    def __init__(self, values: Values) -> None:
        self._values, self._lark, self._schema = values, values.lark, values.schema
        everything = _members(self._schema)
        self._members, self._names = values.possible(everything), list(everything.listed)
        self._takes_others = bool(self._schema.shapes(everything.others))
        self._complete, self._full = has_required(self._members), has_all(self._members, self._takes_others)

    def expression(self) -> str:
        has_any = self._members.listed or self._takes_others
        none = "" if self._members.required else _function_end(self._lark)
        return either([f"{quote(_KEY)} {self._parameter()}::0x0" if has_any else "", none])

    def _parameter(self) -> str:
        def choices(_: str) -> Iterator[str]:
            for index, (name, parts) in enumerate(self._members.listed.items()):
                yield from (f"{quote(name + _KEY_END)} {value}::{noting(index)}" for value in self._value(parts))
            if self._takes_others:
                key = self._values.but(r"/[^\n]*>\n/", [name + _KEY_END for name in self._names])
                yield from (f"{key} {value}::_" for value in self._value(self._members.others))

        return self._lark.rule_with_bits((self._schema, "parameter"), choices)

    def _value(self, parts: Parts) -> list[str]:
        """Alternatives for a value and all that follows it. Each ends with a rule that takes the bits."""
        shapes = self._schema.shapes(parts)
        strings = [shape for shape in shapes if shape.kind == "string"]
        words = [
            quote(word)
            for word, value in _WORDS.items()
            if any(shape.kind == kind_of(value) and value in (shape.constants or [value]) for shape in shapes)
        ]
        as_json = [shape for shape in shapes if shape.kind not in ("string", "boolean", "null")]
        # A string's lexeme would hide those of JSON that begins alike.
        hides = as_json and any(
            shape.constants is None or any(re.match(r"[-0-9\[{]|\Z", each) for each in shape.constants)
            for shape in strings
        )
        is_free = any(self._values.bare_text(shape, _ENDS) == ANY_TEXT for shape in strings)
        if is_free or (hides and not self._schema.strict):
            return [self._ending([Shape("string")], [])]
        choices = [self._ending(strings, words)] if strings or words else []
        return [*choices, f"{self._values.of_shapes(as_json)} {self._ending([], [])}"] if as_json else choices

    def _ending(self, strings: list[Shape], words: list[str]) -> str:
        """A rule for a bare text, if any, the value's end, and all after it."""
        lark = self._lark

        def ended(unwanted: str) -> str:
            texts = [self._values.bare_text(shape, _ENDS, unwanted) for shape in strings]
            return f"{either([*texts, *words])} {quote(_VALUE_END)}"

        def more(unwanted: str = "") -> str:
            return f"{lark.shortest(f'{ended(unwanted)} {quote(_KEY)}')} {self._parameter()}::_"

        def last(unwanted: str = "") -> str:
            return lark.through(f"{ended(unwanted)} {either(map(quote, _FUNCTION_ENDS))}", _CLOSE)

        def choices(_: str) -> Iterator[str]:
            if self._members.required:
                yield f"{more(_EARLY_END)} %if not({self._complete})"
            if self._full:
                yield f"{last(_LATE_KEY)} %if {self._full}"
            undecided = f"and({self._complete}, not({self._full}))" if self._full else self._complete
            yield from (f"{each} %if {undecided}" for each in (more(), last()))

        return lark.rule_with_bits((self._schema, "ending", ended("")), choices)


def _function_end(lark: Lark) -> str:
    return f"{lark.lexeme(either(map(quote, _FUNCTION_ENDS)))} {lark.marker(_CLOSE)}"


def _grammar(lark: Lark, schema: Schema) -> str:
    values, objects = Values(lark, schema), schema.objects()
    if schema.strict and (len(objects) > 1 or objects[0].constants or values.is_beyond_members(objects[0])):
        return rf'{values.arguments()} "\n" {_function_end(lark)}'
    return _Parameters(values).expression()


def _heads(name: str) -> tuple[str, ...]:
    return f"\n<function={name}>\n", f"<function={name}>\n"


# The model also knows Qwen3's JSON, and is led away from it.
SYNTAX = CallSyntax("<tool_call>", _heads, ("\n<function", "\n{"), _read, _grammar, "\n", (_CLOSE,), _typed_members)
