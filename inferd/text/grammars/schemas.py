"""JSON schemas, taken apart far enough to write their values in a model's own call syntax."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from inferd.text.grammars.trial import grammar_problem

Node = dict[str, Any]

MAX_PROPERTIES = 64  # The bits in a parametric rule of llguidance.
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
    "any": {"type", "const", "enum", "$ref", "anyOf", "oneOf", "allOf"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_ALL_KEYWORDS = set().union(*_KEYWORDS.values())
# Free whitespace lets a weak model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Members:
    """What an object may hold."""

    required: dict[str, Any]
    optional: dict[str, Any]
    others: Any
    """The schema of further members, or False."""


@dataclass(frozen=True)
class Schema:
    root: Node
    strict: bool = True
    """Otherwise keywords that llguidance cannot enforce are passed over."""

    def problem(self) -> str:
        """Why this schema cannot be enforced, or nothing. The other methods need a schema that can."""
        return grammar_problem(f"start: {self.json_rule(self.root)}")

    def json_rule(self, node: Any) -> str:
        """A Lark expression for the JSON text of a part of this schema."""
        options = {"x-guidance": _LAYOUT | {"lenient": not self.strict, "coerce_one_of": not self.strict}}
        node = node if isinstance(node, dict) else {}
        if node is self.root or '"$ref": "#' not in json.dumps(node):
            return f"%json {json.dumps(node | options)}"
        whole = json.dumps({**node, "$defs": {"root": self.root}, **options})
        return "%json " + whole.replace('"$ref": "#', '"$ref": "#/$defs/root')

    def variants(self, node: Any) -> list[Node]:
        """The node as alternatives, each a constant or of one type wherever the schema allows that."""
        variants: list[Node] = []
        followed: set[str] = set()
        stack = [node]
        while stack:
            node = stack.pop()
            if not isinstance(node, dict):
                variants += [{}] if node else []
                continue
            keywords = node.keys() & _ALL_KEYWORDS
            if keywords == {"$ref"} and (target := self._resolve(node["$ref"])) is not None:
                stack += [] if node["$ref"] in followed else [target]
                followed.add(node["$ref"])
            elif keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(node["allOf"]) == 1):
                stack += node[keywords.pop()]
            elif keywords - {"type"} == {"enum"}:
                variants += [{"const": value} for value in node["enum"]]
            elif isinstance(node.get("type"), list):
                stack += [node | {"type": kind} for kind in node["type"]]
            else:
                variants.append(node)
        return variants

    def _resolve(self, reference: str) -> Any:
        first, *steps = unquote(reference).split("/")
        node: Any = self.root if first == "#" else None
        for step in steps:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


def is_anything(variant: Node) -> bool:
    return not variant.keys() & _ALL_KEYWORDS


def is_constant(variant: Node) -> bool:
    return variant.keys() & _ALL_KEYWORDS - {"type"} == {"const"}


def is_plain(variant: Node, kind: str, *known: str) -> bool:
    """Whether the variant is of this type, and restricted by no keywords but the known ones."""
    binding = variant.keys() & (_KEYWORDS[kind] | _KEYWORDS["any"])
    return variant.get("type") == kind and binding <= {"type", *known}


def string_lengths(variant: Node) -> tuple[int, int | None] | None:
    """The least and greatest length of a string that is free otherwise."""
    if not is_plain(variant, "string", "minLength", "maxLength"):
        return None
    longest = variant.get("maxLength")
    return int(variant.get("minLength", 0)), None if longest is None else int(longest)


def members(variant: Node) -> Members | None:
    """An object that lists its properties gets no others, unless it asks for them."""
    if not is_plain(variant, "object", "properties", "required", "additionalProperties"):
        return None
    listed = variant.get("properties", {})
    required = {
        name: listed.get(name, variant.get("additionalProperties", True)) for name in variant.get("required", ())
    }
    optional = {name: node for name, node in listed.items() if name not in required}
    if len(required) + len(optional) > MAX_PROPERTIES:
        return None
    return Members(required, optional, variant.get("additionalProperties", "properties" not in variant))
