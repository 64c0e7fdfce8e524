"""JSON schemas, taken apart far enough to write and read their values in a model's own call syntax.

Whatever is not understood here is passed over, so a shape never excludes a value that the schema allows.
"""

import json
import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import unquote

from inferd.text.grammars.dialects import KINDS, Node, standard

Parts = tuple[Any, ...]
"""Schemas that a value must all satisfy. With none, it may be anything."""

NUMBERS = ("integer", "number")
_MAX_SHAPES = 1024
_MAX_STEPS = 8192
_MAX_OBJECTS = 64
_LARGEST = 1e308
_KIND_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_OWN = {"type", "const", "enum", "minLength", "maxLength", "pattern", "format", "items", "prefixItems", "minItems"}
_OWN |= {"maxItems", "properties", "required", "additionalProperties", "patternProperties", "minProperties"}
_OWN |= {"maxProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# Free whitespace lets a weak model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

T = TypeVar("T")


@dataclass(frozen=True)
class Members:
    """What an object may hold."""

    listed: dict[str, Parts]
    required: list[str]
    others: Parts


@dataclass(frozen=True)
class Shape:
    """The values of one kind that a schema allows."""

    kind: str
    parts: tuple[Node, ...] = ()
    """Their references and alternatives are already taken into account."""
    constants: tuple[Any, ...] | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        return self.kind, *map(id, self.parts)

    def values(self, keyword: str, *types: type) -> list[Any]:
        """What the parts give for a keyword, as far as it has one of these types."""
        return [part[keyword] for part in self.parts if type(part.get(keyword)) in types]

    def counts(self, noun: str) -> tuple[int, int | None]:
        """The least and greatest `Length` or number of `Items`."""
        fewest, most = max([0, *self.values(f"min{noun}", int)]), min(self.values(f"max{noun}", int), default=None)
        return (0, None) if most is not None and most < fewest else (fewest, most)

    def range(self) -> tuple[float, float]:
        """The least and greatest number."""
        lows, highs = [-_LARGEST, *self.values("minimum", int, float)], [_LARGEST, *self.values("maximum", int, float)]
        low = max(lows + [_past(bound, 1) for bound in self.values("exclusiveMinimum", int, float)])
        high = min(highs + [_past(bound, -1) for bound in self.values("exclusiveMaximum", int, float)])
        return (math.ceil(low), math.floor(high)) if self.kind == "integer" else (low, high)

    def members(self) -> Members:
        required = [name for names in self.values("required", list) for name in names if isinstance(name, str)]
        names = dict.fromkeys([*required, *(name for listed in self.values("properties", dict) for name in listed)])
        return Members({name: self.member(name) for name in names}, list(dict.fromkeys(required)), self.member(None))

    def member(self, name: str | None) -> Parts:
        """None stands for any name that is not listed."""
        found = []
        for part in self.parts:
            if isinstance(listed := part.get("properties"), dict) and name in listed:
                found.append(listed[name])
            elif "patternProperties" not in part:
                found.append(part.get("additionalProperties"))
        return tuple(found)

    def items(self) -> tuple[list[Parts], Parts]:
        """The schemas of an array's first items, and of all that follow."""
        firsts = [first if isinstance(first := part.get("prefixItems"), list) else [] for part in self.parts]

        def at(index: int) -> Parts:
            pairs = zip(firsts, self.parts, strict=True)
            return tuple(first[index] if index < len(first) else part.get("items") for first, part in pairs)

        count = max(map(len, firsts), default=0)
        return [at(index) for index in range(count)], at(count)


class Schema:
    def __init__(self, root: Node, strict: bool = False) -> None:
        self.root = standard(root)
        self.strict = strict
        """All of it must be enforced. Otherwise only what can be."""
        self._shapes: dict[tuple[int, ...], tuple[Parts, list[Shape]]] = {}
        self._derived: dict[Any, Any] = {}

    def shapes(self, parts: Parts) -> list[Shape]:
        """A valid value has at least one of these."""
        parts = tuple(part for part in parts if isinstance(part, dict) or part is False)
        if (key := tuple(map(id, parts))) not in self._shapes:
            try:
                found = list(islice(self._alternatives(parts), _MAX_SHAPES + 1))
                if len(found) > _MAX_SHAPES:
                    raise OverflowError
            except OverflowError:
                if self.strict:
                    raise
                found = [()]
            shapes = {shape.key: shape for each in found for shape in _shapes_of(each)}
            self._shapes[key] = parts, list(shapes.values())  # The parts are kept so that their ids stay theirs.
        return self._shapes[key][1]

    def objects(self) -> list[Shape]:
        """The shapes of a call's arguments."""
        objects = [shape for shape in self.shapes((self.root,)) if shape.kind == "object"]
        return objects if objects and (self.strict or len(objects) <= _MAX_OBJECTS) else [Shape("object")]

    def derived(self, derive: Callable[["Schema"], T]) -> T:
        """What a function makes of this schema. It is called once."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return self._derived[derive]

    def json_rule(self, shape: Shape | None = None) -> str:
        """A Lark expression for the JSON of the schema or of one shape, in the order in which it lists members."""
        options = {"x-guidance": _LAYOUT | {"lenient": not self.strict, "coerce_one_of": not self.strict}}
        if shape is None:
            return f"%json {json.dumps(self.root | options)}"
        parts = [{key: value for key, value in part.items() if key in _OWN} for part in shape.parts]
        node = {"allOf": [{"type": shape.kind}, *parts], **options}
        if '"$ref": "#' in json.dumps(parts):
            node["$defs"] = {"root": self.root}
        return "%json " + json.dumps(node).replace('"$ref": "#', '"$ref": "#/$defs/root')

    def resolve(self, reference: Any) -> Any:
        """None for anything but a pointer into this schema."""
        first, *steps = unquote(reference).split("/") if isinstance(reference, str) else [""]
        node: Any = self.root if first == "#" else None
        for step in steps:
            if isinstance(node, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(node):
                node = node[int(step)]
            else:
                node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node

    def _alternatives(self, parts: Parts) -> Iterator[tuple[Node, ...]]:
        """Follows references and multiplies out alternatives. A list among the pending schemas is a choice."""
        stack: list[tuple[Parts, tuple[Node, ...]]] = [(parts, ())]
        work = 0
        while stack:
            pending, taken = stack.pop()
            if (work := work + 1 + (len(pending) + len(taken)) // 16) > _MAX_STEPS:
                raise OverflowError
            if not pending:
                yield tuple(node for node in taken if not _OWN.isdisjoint(node))
                continue
            node, pending = pending[0], pending[1:]
            if isinstance(node, list) and node:
                if len(node) * (1 + len(pending) // 16) > _MAX_STEPS:
                    raise OverflowError
                stack += [((choice, *pending), taken) for choice in reversed(node)]
            elif isinstance(node, dict) and not any(node is each for each in taken):
                joined = node["allOf"] if isinstance(node.get("allOf"), list) else ()
                choices = [node[key] for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)]
                target = [self.resolve(node["$ref"])] if "$ref" in node else []
                stack.append(((*target, *joined, *choices, *pending), (*taken, node)))
            elif node is not False:
                stack.append((pending, taken))


def kind_of(value: Any) -> str:
    return "integer" if type(value) is float and value.is_integer() else _KIND_OF.get(type(value), "object")


def _shapes_of(parts: tuple[Node, ...]) -> list[Shape]:
    kinds, constants = set(KINDS), None
    for part in parts:
        named = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
        if named and all(name in KINDS for name in named):
            kinds &= {*named, "integer"} if "number" in named else {*named}
        for values in ([part["const"]] if "const" in part else None, part.get("enum")):
            if isinstance(values, list) and values and (constants is None or len(values) < len(constants)):
                constants = values
    if constants is not None:
        by_kind = {kind: tuple(each for each in constants if kind_of(each) == kind) for kind in KINDS if kind in kinds}
        # Gemini's clients list the choices of an integer as strings. Such a list says nothing here.
        if any(by_kind.values()):
            return [Shape(kind, parts, values) for kind, values in by_kind.items() if values]
    shapes = [Shape(kind, parts) for kind in KINDS if kind in kinds and not (kind == "integer" and "number" in kinds)]
    return [shape for shape in shapes if shape.kind not in NUMBERS or operator.le(*shape.range())]


def _past(bound: float, direction: int) -> float:
    return math.nextafter(max(-_LARGEST, min(_LARGEST, bound)), direction * math.inf)
