"""Rewrites tools for a template, such as Gemma's, that shows only a schema's types, properties and string choices."""

import json
from typing import Any

import msgspec

from inferd.text.grammars.dialects import Node
from inferd.text.grammars.schemas import Schema, kind_of

_MAX_INLINED_BYTES = 1 << 17
_MAX_MERGED = 64
_MAX_DEPTH = 24
_INNER = {"items", "additionalProperties"}


def flattened(tools: list[Node]) -> list[Node]:
    """References are written out, and what has no place goes into a description. A plain schema stays as it is."""
    flattener = _Flattener()
    return [flattener.tool(tool) for tool in tools]


class _Flattener:
    def __init__(self) -> None:
        self._bytes_left = _MAX_INLINED_BYTES
        self._schema = Schema({})

    def tool(self, tool: Node) -> Node:
        if not (parameters := tool["function"].get("parameters")):
            return tool
        self._schema = Schema(parameters)
        root = self._joined(parameters, ("#",), 0)[0]
        # The root has no description, so the members of all its alternatives are shown.
        for choice in _take_choices(root)[:_MAX_MERGED]:
            root = _merged(root, self._joined(choice, ("#",), 0)[0] | {"required": []})
        root = {"type": "object"} | self._flat(root, ("#",), 0)
        return tool | {"function": tool["function"] | {"parameters": root}}

    def _flat(self, node: Any, within: tuple[str, ...], depth: int) -> Any:
        """`within` has the references that are being written out, which a recursive schema meets again."""
        if not isinstance(node, dict):
            return node
        node, within = self._joined(node, within, depth)
        if choices := [self._flat(choice, within, depth + 1) for choice in _take_choices(node)]:
            node = _with_choices(node, choices)
        if isinstance(kinds := node.get("type"), list):
            del node["type"]
            node = _with_choices(node, [{"type": kind} for kind in kinds])
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if isinstance(values := node.get("enum"), list) and values:
            node.setdefault("type", kind_of(values[0]))
            if str(node["type"]).lower() != "string":
                node = _described(node, node.pop("enum"))
        if isinstance(listed := node.pop("properties", None), dict):
            node["properties"] = {name: self._flat(each, within, depth + 1) for name, each in listed.items()}
            node.setdefault("type", "object")
        if not isinstance(node.get("required", []), list):
            del node["required"]
        return node | {key: self._flat(node[key], within, depth + 1) for key in node.keys() & _INNER}

    def _joined(self, node: Any, within: tuple[str, ...], depth: int) -> tuple[Node, tuple[str, ...]]:
        """A copy of the node, merged with what it refers to and with its `allOf`."""
        node = dict(node) if isinstance(node, dict) else {}
        parts = parts if isinstance(parts := node.pop("allOf", None), list) else []
        if isinstance(reference := node.pop("$ref", None), str):
            if reference in within or self._bytes_left < 0 or depth > _MAX_DEPTH:
                node.setdefault("description", f"A {reference.rpartition('/')[2]}.")
                parts = [{"type": "object", "properties": {}}, *parts]
            else:
                parts, within = [self._schema.resolve(reference), *parts], (*within, reference)
                self._bytes_left -= len(msgspec.json.encode(parts[0]))
        for part in parts[:_MAX_MERGED]:
            part, within = self._joined(part, within, depth + 1)
            node = _merged(node, part)
        return node, within


def _take_choices(node: Node) -> list[Any]:
    return [each for key in ("anyOf", "oneOf") if isinstance(listed := node.pop(key, None), list) for each in listed]


def _merged(node: Node, more: Node) -> Node:
    merged = more | node
    if isinstance(node.get("properties"), dict) and isinstance(more.get("properties"), dict):
        merged["properties"] = more["properties"] | node["properties"]
    if isinstance(node.get("required"), list) and isinstance(more.get("required"), list):
        merged["required"] = node["required"] + more["required"]
    return merged


def _with_choices(node: Node, choices: list[Any]) -> Node:
    others = [each for each in choices if isinstance(each, dict) and str(each.get("type")).lower() != "null"]
    if len(others) < len(choices):
        node = node | {"nullable": True}
    if len(others) <= 1:
        return _merged(node, others[0] if others else {"type": "null"})
    if all(each.get("type") == "string" and isinstance(each.get("enum"), list) for each in others):
        return node | {"type": "string", "enum": [value for each in others for value in each["enum"]]}
    # Without properties, the template would take an object's other keywords for them.
    kind = others[0].get("type", "object")
    return _described({"type": kind} | ({"properties": {}} if kind == "object" else {}) | node, others)


def _described(node: Node, choices: list[Any]) -> Node:
    # Choices within choices have been quoted already, and quoting them again would double them at every level.
    choices_text = f"One of: {json.dumps(choices, ensure_ascii=False)}".replace('\\"', "'")
    return node | {"description": f"{node.get('description') or ''} {choices_text}".lstrip()}
