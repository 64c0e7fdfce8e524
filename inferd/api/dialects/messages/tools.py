"""The tools of a message request, which its messages may load, add and take away."""

import json
from typing import Any

from inferd.api.core.request import MAX_TOOLS, OfferedTool, ToolChoice
from inferd.api.decoding import convert
from inferd.api.dialects.messages.body import ToolChange, ToolDefinition, WantedTool
from inferd.api.dialects.transcript import Part, announce
from inferd.text.conversation import Tool
from inferd.text.errors import InputError
from inferd.text.nesting import check_depth


class Toolbox:
    """A deferred tool stays out of the prompt, and cannot be called, until a message refers to it."""

    def __init__(self, sent: list[dict[str, Any]]) -> None:
        self.marked = False
        """A tool has `cache_control`."""
        self._tools: dict[str, OfferedTool] = {}
        self._callable: set[str] = set()
        self._announced: set[str] = set()
        # inferd does not search for tools on the model's behalf, and shows it all of them instead.
        searches = [index for index, tool in enumerate(sent) if str(tool.get("type")).startswith("tool_search_tool")]
        for index, given in enumerate(sent):
            if index in searches:
                continue
            definition = _definition(given, f"tools[{index}]")
            if definition.name in self._tools:
                raise InputError("tools", "two tools have the same name")
            listed = bool(searches) or not definition.defer_loading
            self._tools[definition.name] = _offered(definition, f"tools[{index}]", listed)
            self._callable |= {definition.name} if listed else set()
            self.marked |= definition.cache_control is not None

    def load(self, name: str) -> Part:
        offered = self._tools.get(name)
        if offered is None:
            return Part(f"The tool {name} is not available.")
        self._callable.add(name)
        if offered.listed or name in self._announced:
            return Part(f"The tool {name} can be called from now on.")
        self._announced.add(name)
        return announce([offered.tool])

    def change(self, block: ToolChange, place: str) -> Part:
        name = block.tool.name
        if block.type == "tool_removal":
            self._callable.discard(name)
            return Part(f"The tool {name} can no longer be called.")
        if block.tool.definition is not None:
            definition = _definition(block.tool.definition, f"{place}.tool.definition")
            name = definition.name
            self._tools[name] = _offered(definition, f"{place}.tool.definition", listed=False)
            self._announced.discard(name)
            if len(self._tools) > MAX_TOOLS:
                raise InputError(place, f"a request may hold at most {MAX_TOOLS} tools")
        return self.load(name)

    def offered(self) -> list[OfferedTool]:
        return list(self._tools.values())

    def choice(self, wanted: WantedTool | None) -> ToolChoice:
        wanted = wanted or WantedTool("auto")
        if wanted.type == "tool":
            if wanted.name is None:
                raise InputError("tool_choice.name", "this field is required")
            return ToolChoice("required", (wanted.name,), single=True)
        single = bool(wanted.disable_parallel_tool_use)
        return ToolChoice("required" if wanted.type == "any" else wanted.type, tuple(self._callable), single)


def _definition(given: dict[str, Any], place: str) -> ToolDefinition:
    check_depth(given, place)
    if (kind := given.get("type")) not in (None, "custom"):
        raise InputError(f"{place}.type", f"inferd has no built-in tools, such as {str(kind)[:40]!r}")
    return convert(given, ToolDefinition, place)


def _offered(definition: ToolDefinition, place: str, listed: bool) -> OfferedTool:
    description = definition.description
    if definition.input_examples:
        examples = "\n".join(json.dumps(example, ensure_ascii=False) for example in definition.input_examples)
        description = f"{description or ''}\n\nExamples of input:\n{examples}".lstrip()
    tool = Tool(definition.name, description, definition.input_schema, definition.strict)
    return OfferedTool(tool, f"{place}.input_schema", listed)
