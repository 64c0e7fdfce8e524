"""The grammar of the JSON values that a schema allows, with an object's members in any order.

llguidance's own compiler fixes the order, and so silently drops a member that the model writes late.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from inferd.text.grammars.lark import ANY_TEXT, Lark, either, quote, without
from inferd.text.grammars.patterns import FORMATS, whole_match
from inferd.text.grammars.schemas import NUMBERS, Members, Parts, Schema, Shape, kind_of
from inferd.text.grammars.trial import grammar_problem

COUNTED_MEMBERS = 64  # The bits in a rule's parameter.
_EXACT_NUMBERS = 2**53
_SHORT_CHARS = 64
_MAX_LOOSE_ITEMS = 1 << 16
# While characters are counted no mask can be reused, and one may then take a walk of the whole vocabulary.
_MAX_LOOSE_CHARS = 256
_ESCAPE = r'\\(["\\\/bfnrt]|u([0-9a-ce-fA-CE-F]H{3}|[dD][0-7]H{2}|[dD][89abAB]H{2}\\u[dD][c-fC-F]H{2}))'
_STRING = r'/"([^"\\\x00-\x1F]|' + _ESCAPE.replace("H", "[0-9a-fA-F]") + ')*"/'
_WHOLE = "-?(0|[1-9][0-9]*)"
_MANTISSA = r"[1-9](\.[0-9]+)?"
_LARGE = r"[eE]\+?(1[6-9]|[2-9][0-9]|[12][0-9][0-9]|30[0-7])"
_SMALL = r"[eE]-(0?[5-9]|[1-9][0-9]{1,2})"
_NUMBER = rf"/{_WHOLE}(\.[0-9]+)?([eE](-[0-9]{{1,3}}|\+?([0-9]{{1,2}}|[12][0-9][0-9]|30[0-7])))?/"
_BOUNDS = {"minimum": max, "exclusiveMinimum": max, "maximum": min, "exclusiveMaximum": min}


class Values:
    """Another syntax overrides the attributes, and the methods for strings and keys.

    Methods raise `ValueError` for a part of a strict schema that cannot be enforced.
    """

    comma = "/, ?/"
    words: dict[Any, tuple[str, ...]] = {True: ("true",), False: ("false",), None: ("null",)}  # noqa: RUF012

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self.lark = lark
        self.schema = schema

    def arguments(self) -> str:
        return self.of_shapes(self.schema.objects())

    def value(self, parts: Parts) -> str:
        """Nothing if no value is valid."""
        return self.of_shapes(self.schema.shapes(parts))

    def of_shapes(self, shapes: list[Shape]) -> str:
        numbers = [shape for shape in shapes if shape.kind in NUMBERS]
        if len(numbers) > 1 and not self.schema.strict and any(shape.constants is None for shape in numbers):
            # The lexemes of two ranges could hide each other.
            kind = "number" if any(shape.kind == "number" for shape in numbers) else "integer"
            shapes = [Shape(kind), *(shape for shape in shapes if shape.kind not in NUMBERS)]
        return either(map(self._shape, shapes))

    def string(self, shape: Shape) -> str:
        if shape.constants is not None:
            return self.lark.lexeme(either(quote(json.dumps(each, ensure_ascii=False)) for each in shape.constants))
        patterns, (fewest, most) = self._patterns(shape), self._counts(shape, "Length", _MAX_LOOSE_CHARS)
        node = {"type": "string", "minLength": fewest} | ({} if most is None else {"maxLength": most})
        if patterns:
            whole = Schema(node | {"allOf": [{"pattern": f"^(?:{each})$"} for each in patterns]}, True).json_rule()
            # Rules that are cheap alone may be too costly together.
            if not (problem := grammar_problem(f"start: {whole}", [""])):
                return self.lark.named(whole)
            self._pass_over(problem)
        return self.lark.lexeme(_STRING) if (fewest, most) == (0, None) else self._json(node)

    def key(self, name: str) -> str:
        return f"{quote(json.dumps(name, ensure_ascii=False))} /: ?/"

    def other_key(self, listed: list[str]) -> str:
        return f"{self.but(_STRING, [json.dumps(name, ensure_ascii=False) for name in listed])} /: ?/"

    def bare_text(self, shape: Shape, ends: Sequence[str], unwanted: str = "") -> str:
        """A string as it stands where it has no quotes and no escapes. It never runs past one of the `ends`, where a
        reader would end it. Unless it may be very long, it is also none of the `unwanted` texts."""
        if shape.constants is not None:
            return either(map(quote, shape.constants))
        patterns, (fewest, most) = self._patterns(shape), self._counts(shape, "Length", _MAX_LOOSE_CHARS)
        wanted = f" & ~{unwanted}" if unwanted else ""
        if patterns or fewest > _SHORT_CHARS:
            rules = " & ".join([*(f"/{each}/" for each in patterns), _characters(fewest, most)])
            exact = f"({without(f'({rules})', ends)}{wanted})"
            # Every end has a `<`, so a strict text can also be kept from them by doing without that character.
            for text in (exact, f"({rules} & /[^<]*/)") if self.schema.strict else (exact,):
                problem = grammar_problem(f"start: TEXT\nTEXT: {text} {either(map(quote, ends))}", ["", *ends])
                if not problem:
                    return text
            self._pass_over(problem)
            fewest = min(fewest, _SHORT_CHARS)
        # Only a text that is still too short can run past an end, and llguidance cannot intersect long counts.
        head = fewest and fewest + max(map(len, ends))
        if most is None or most <= head + _SHORT_CHARS:
            text = without(_characters(fewest, most), ends if fewest else ())
            return f"({text}{wanted})" if wanted else text
        if not fewest:
            return _characters(0, most)
        short, whole_head = without(_characters(fewest, head), ends), without(_characters(head, head), ends)
        return either([short, f"{whole_head} {_characters(0, most - head)}"])

    def but(self, text: str, literals: list[str]) -> str:
        return self.lark.lexeme(f"{text} & ~{either(map(quote, literals))}" if literals else text)

    def is_beyond_members(self, shape: Shape) -> bool:
        """Whether a strict object has rules that only llguidance's own compiler enforces."""
        counts = any(part.keys() & {"patternProperties", "minProperties", "maxProperties"} for part in shape.parts)
        return self.schema.strict and (counts or len(shape.members().listed) > COUNTED_MEMBERS)

    def possible(self, members: Members) -> Members:
        """Leaves out the members that no value fits. If one of them is required, it may be anything."""
        required = set(members.required)
        listed = {
            name: parts if self.schema.shapes(parts) else ()
            for name, parts in members.listed.items()
            if name in required or self.schema.shapes(parts)
        }
        return Members(listed, members.required, members.others)

    def _shape(self, shape: Shape) -> str:
        # Schemas share the rules of values that they do not restrict.
        owner = shape.parts and id(self.schema)
        return self.lark.rule((type(self), owner, shape.key), lambda: self._written(shape))

    def _written(self, shape: Shape) -> str:
        if shape.kind == "string":
            return self.string(shape)
        if shape.constants is not None:
            return either(map(self._constant, shape.constants))
        if shape.kind in ("boolean", "null"):
            return either(map(self._constant, (None,) if shape.kind == "null" else (True, False)))
        if shape.kind == "array":
            return self._array(shape)
        return self._object(shape) if shape.kind == "object" else self._number(shape)

    def _constant(self, value: Any) -> str:
        match kind_of(value):
            case "boolean" | "null":
                return either(map(quote, self.words[value]))
            case "integer" | "number":
                whole = [rf"/{int(value)}(\.0+)?/"] if value == int(value) else []
                return self.lark.lexeme(either([*whole, quote(json.dumps(value))]))
            case "array":
                node = {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "items": False}
            case _:
                listed = {name: {"const": item} for name, item in value.items()}
                node = {"properties": listed, "required": list(value), "additionalProperties": False}
        return self.value((node | {"type": kind_of(value)},))

    def _patterns(self, shape: Shape) -> list[str]:
        """Regular expressions that the whole string must match. A format binds only if the schema is strict."""
        strict, expressions = self.schema.strict, []
        formats = [FORMATS[name] for name in shape.values("format", str) if strict and name in FORMATS]
        for pattern in (*shape.values("pattern", str), *formats):
            try:
                expressions.append(whole_match(pattern))
            except ValueError as error:
                self._pass_over(str(error))
        return expressions

    def _pass_over(self, problem: str) -> None:
        if self.schema.strict:
            raise ValueError(problem)

    def _counts(self, shape: Shape, noun: str, greatest: int) -> tuple[int, int | None]:
        """Unless the schema is strict, a bound above the greatest is passed over."""
        fewest, most = shape.counts(noun)
        if self.schema.strict:
            return fewest, most
        return fewest if fewest <= greatest else 0, most if most is None or most <= greatest else None

    def _number(self, shape: Shape) -> str:
        strict, is_whole = self.schema.strict, shape.kind == "integer"
        node = {
            keyword: tightest(bounds)
            for keyword, tightest in _BOUNDS.items()
            if (bounds := [each for each in shape.values(keyword, int, float) if strict or abs(each) < _EXACT_NUMBERS])
        }
        low, high = shape.range()
        # llguidance 1.7 takes no negative number as a multiple, and divides decimals otherwise than floats do.
        steps = [each for each in shape.values("multipleOf", int) if is_whole and low >= 0 and 0 < each < 1 << 16]
        steps = shape.values("multipleOf", int, float) if strict else steps
        if node or steps:
            digits = self._json({"type": shape.kind, "allOf": [node, *({"multipleOf": each} for each in steps)]})
        else:
            digits = self.lark.lexeme(f"/{_WHOLE}/" if is_whole else _NUMBER)
        exponents = [] if steps and strict else self._exponents(low, high, is_whole)
        return either([digits + r" /\.0+/?" * is_whole, *exponents])

    def _exponents(self, low: float, high: float, is_whole: bool) -> Iterator[str]:
        """llguidance writes ranges without exponents, and templates write very small and large numbers with them."""
        forms = {f"[1-9]{_LARGE}": (1e16, 1e308)} if is_whole else {_MANTISSA + _LARGE: (1e16, 1e308)}
        forms |= {} if is_whole else {_MANTISSA + _SMALL: (5e-324, 1e-4)}
        for sign, least, most in (("", low, high), ("-", -high, -low)):
            for form, (start, end) in forms.items():
                if (least <= start and end <= most) if self.schema.strict else (least <= end and start <= most):
                    yield f"/{sign}{form}/"

    def _array(self, shape: Shape) -> str:
        (fewest, most), (firsts, others) = self._counts(shape, "Items", _MAX_LOOSE_ITEMS), shape.items()
        items = list(takewhile(bool, map(self.value, firsts[:most])))
        rest = ""
        if len(items) == len(firsts) and most != len(items) and (item := self.value(others)):
            items = items or [item]
            left = None if most is None else most - len(items)
            rest = f"({self.comma} {item}){_times(max(0, fewest - len(items)), left)}" if left != 0 else ""
        for index in reversed(range(len(items))):
            rest = self.lark.named(f"{self.comma * bool(index)} {items[index]} {rest}") + "?" * (index >= fewest)
        return f'"[" {rest} "]"'

    def _object(self, shape: Shape) -> str:
        if self.is_beyond_members(shape):
            return self.lark.named(self.schema.json_rule(shape))
        everything = shape.members()
        members = self.possible(everything)
        other = self.value(members.others)
        other = other and self.lark.named(f"{self.other_key(list(everything.listed))} {other}")
        if not members.listed:
            # Repetition takes linear time, unlike the recursion below, and a map may be long.
            return f'"{{" ({other} ({self.comma} {other})*)? "}}"' if other else '"{" "}"'
        written = [f"{self.key(name)} {self.value(parts)}" for name, parts in members.listed.items()]
        key = (type(self), id(self.schema), shape.key, "member")

        def member(name: str) -> list[str]:
            full = has_all(members, bool(other))
            steps = [f'"}}" %if {has_required(members)}', f"{self.comma} {name}::_" + (full and f" %if not({full})")]
            after = self.lark.rule_with_bits((*key, "after"), lambda _: steps)
            choices = [f"{each} {after}::{noting(index)}" for index, each in enumerate(written)]
            return [*choices, f"{other} {after}::_"] if other else choices

        return f'"{{" {self.lark.rule_with_bits(key, member)}::0x0' + ("" if members.required else ' | "{" "}"')

    def _json(self, node: dict[str, Any]) -> str:
        return self.lark.named(Schema(node, strict=True).json_rule())


def noting(index: int) -> str:
    """What follows a rule's name to note that a member is written, which it may be only once. Required members come
    first, and those past the parameter's bits go uncounted."""
    return f"set_bit({index}) %if bit_clear({index})" if index < COUNTED_MEMBERS else "_"


def has_required(members: Members) -> str:
    return f"is_ones([0:{min(len(members.required), COUNTED_MEMBERS)}])" if members.required else "true"


def has_all(members: Members, takes_others: bool) -> str:
    """The condition under which no further member may follow. Nothing if one always may."""
    count = len(members.listed)
    return "" if takes_others or count > COUNTED_MEMBERS else f"is_ones([0:{count}])"


def _characters(fewest: int, most: int | None) -> str:
    return ANY_TEXT if (fewest, most) == (0, None) else f"/(?s:.{_times(fewest, most)})/"


def _times(fewest: int, most: int | None) -> str:
    return f"{{{fewest},{'' if most is None else most}}}"
