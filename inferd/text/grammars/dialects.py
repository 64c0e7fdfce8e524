"""Schemas come in several dialects. These functions rewrite them as today's JSON Schema."""

import re
from collections.abc import Callable
from typing import Any

Node = dict[str, Any]

KINDS = ("string", "number", "integer", "boolean", "null", "array", "object")
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# Gemini's clients write these, and send their 64-bit counts as strings.
_ALIASES = {re.sub("[A-Z]", lambda upper: f"_{upper[0].lower()}", name): name for name in (*_COUNTS, "anyOf")}
_ALIASES |= {"additional_properties": "additionalProperties", "ref": "$ref", "defs": "$defs"}


def rewritten(node: Any, change: Callable[[Node], Node]) -> Any:
    """A copy with `change` applied to the schema and then to each schema within it."""
    if isinstance(node, list):
        return [rewritten(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    node = change(dict(node))
    for key, value in node.items():
        if key in _SCHEMAS:
            node[key] = rewritten(value, change)
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            node[key] = {name: rewritten(each, change) for name, each in value.items()}
    return node


def standard(root: Node) -> Node:
    """Takes OpenAPI's and Gemini's forms, and those of older drafts."""
    return rewritten(root, _standard_node)


def _standard_node(node: Node) -> Node:
    if not _ALIASES.keys().isdisjoint(node):
        node = {_ALIASES.get(key, key): value for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str):
        node["$ref"] = re.sub(r"\A#/defs/", "#/$defs/", reference)
    if "type" in node:
        node["type"] = list(map(_kind, kind)) if isinstance(kind := node["type"], list) else _kind(kind)
    for key in node.keys() & _COUNTS:
        if re.fullmatch(r"[0-9]{1,18}(\.0)?", str(node[key])):
            node[key] = int(str(node[key]).removesuffix(".0"))
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    if node.get("format") == "enum":
        del node["format"]
    return _or_null(node) if node.pop("nullable", None) is True else node


def _kind(name: Any) -> Any:
    return name.lower() if isinstance(name, str) else name


def _or_null(node: Node) -> Node:
    if node.keys() & {"$ref", "anyOf", "oneOf", "allOf", "const"}:
        outer = {key: node.pop(key) for key in ("description", "$defs", "definitions") if key in node}
        return outer | {"anyOf": [node, {"type": "null"}]}
    if "type" in node and "null" not in (kinds := node["type"] if isinstance(node["type"], list) else [node["type"]]):
        node["type"] = [*kinds, "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"] = [*node["enum"], None]
    return node
