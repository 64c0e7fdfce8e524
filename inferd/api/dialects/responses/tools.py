"""The tools of a response request. The model knows only functions, so every other kind is shown to it as one."""

from dataclasses import dataclass
from typing import Any, Literal

from inferd.api.core.request import MAX_TOOLS, OfferedTool, ToolChoice
from inferd.api.decoding import convert
from inferd.api.dialects.responses.body import AllowedTools, NamedTool, ToolDefinition
from inferd.api.dialects.transcript import Part, announce
from inferd.text.conversation import TextGrammar, Tool
from inferd.text.errors import InputError
from inferd.text.nesting import check_depth

CUSTOM_ARGUMENT = "input"
_DEMANDS = {"lark": "follow this Lark grammar", "regex": "match this regular expression"}


@dataclass(frozen=True)
class Target:
    """What the client calls a function that the model sees."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    def __init__(self, sent: list[dict[str, Any]]) -> None:
        check_depth(sent, "tools")
        # Codex always offers the web search that OpenAI's servers run, and works without it.
        self.in_use = [tool for tool in sent if not _is_hosted_search(tool)]
        """What the response repeats as its `tools`."""
        if sent and not self.in_use:
            raise _built_in(sent[0].get("type"), "tools[0]")
        self.targets: dict[str, Target] = {}
        self._offered: dict[str, OfferedTool] = {}
        # Without a search that the client runs, a deferred tool could never be found.
        self._defers = any(tool.get("type") == "tool_search" for tool in self.in_use)
        for index, given in enumerate(sent):
            if not _is_hosted_search(given):
                self._add(given, f"tools[{index}]", listed=True)

    def load(self, sent: list[dict[str, Any]], place: str) -> Part:
        """Makes tools callable that an item of the input holds, and describes them."""
        check_depth(sent, place)
        return announce([tool for i, given in enumerate(sent) for tool in self._add(given, f"{place}[{i}]", False)])

    def offered(self) -> list[OfferedTool]:
        return list(self._offered.values())

    def _add(self, given: dict[str, Any], place: str, listed: bool) -> list[Tool]:
        if given.get("type") != "namespace":
            return self._add_one(given, place, listed)
        group, added = convert(given, ToolDefinition, place), list[Tool]()
        for index, member in enumerate(group.tools):
            # The namespace's description stands once, before that of its first tool.
            preface = f"{group.name}.*: {group.description}" if group.description and not added else None
            added += self._add_one(member, f"{place}.tools[{index}]", listed, group.name, preface)
        return added

    def _add_one(
        self, given: dict[str, Any], place: str, listed: bool, namespace: str | None = None, preface: str | None = None
    ) -> list[Tool]:
        kind = given.get("type")
        if kind not in ("function", "custom", "tool_search"):
            raise _built_in(kind, place)
        definition = convert(given | {"name": kind} if kind == "tool_search" else given, ToolDefinition, place)
        if listed and definition.defer_loading and self._defers:
            return []
        target = Target(kind, definition.name, namespace)
        tool = _function(definition, target, preface)
        if listed and tool.name in self._offered:
            raise InputError("tools", "two tools have the same name")
        if listed or not (tool.name in self._offered and self._offered[tool.name].listed):
            self._offered[tool.name], self.targets[tool.name] = OfferedTool(tool, f"{place}.parameters", listed), target
        if len(self._offered) > MAX_TOOLS:
            raise InputError(place, f"a request may hold at most {MAX_TOOLS} tools")
        return [tool]


def tool_choice(wanted: Literal["none", "auto", "required"] | dict[str, Any] | None) -> ToolChoice:
    if not isinstance(wanted, dict):
        return ToolChoice(wanted or "auto")
    check_depth(wanted, "tool_choice")
    if wanted.get("type") == "allowed_tools":
        allowed = convert(wanted, AllowedTools, "tool_choice")
        return ToolChoice(allowed.mode, tuple(function_name(tool.name, tool.namespace) for tool in allowed.tools))
    named = convert(wanted, NamedTool, "tool_choice")
    return ToolChoice("required", (function_name(named.name, named.namespace),), single=True)


def _function(definition: ToolDefinition, target: Target, preface: str | None) -> Tool:
    name, description = function_name(target.name, target.namespace), definition.description
    if preface:
        description = f"{preface}\n\n{description or ''}".rstrip()
    if target.kind != "custom":
        return Tool(name, description, definition.parameters, definition.strict)
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
    grammars = {}
    if (given := definition.format) and given.definition:
        grammar = grammars[CUSTOM_ARGUMENT] = TextGrammar(given.syntax or "lark", given.definition)
        text["description"] += f" It must {_DEMANDS[grammar.syntax]}:\n{grammar.definition}"
    schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
    return Tool(name, description, schema | {"additionalProperties": False}, grammars=grammars)


def _is_hosted_search(tool: dict[str, Any]) -> bool:
    kind = str(tool.get("type"))
    return kind.startswith("web_search") or (kind == "tool_search" and tool.get("execution") != "client")


def _built_in(kind: object, place: str) -> InputError:
    return InputError(f"{place}.type", f"inferd has no built-in tools, such as {str(kind)[:40]!r}")
