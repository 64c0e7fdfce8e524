"""What a chat template cannot take, found by rendering small chats with it, so that any template is served."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None, Json], str]
"""From messages, tools and variables to a prompt, or to nothing if the template refuses them."""

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Habits:
    knows_calls: bool
    takes_late_system: bool
    """A system message that is not the first message."""
    needs_user: bool
    needs_user_first: bool
    """With tools, the first message after the system's is taken for the user's."""
    takes_stray_results: bool
    """A result that does not directly follow its call."""
    takes_parallel_calls: bool
    text_beside_call: Literal["before", "after", "lost"]
    shows_references: bool
    efforts: tuple[str, ...]

    @classmethod
    def of(cls, source: str, render: Render) -> Self:
        def said(role: str, content: str = "") -> Json:
            return {"role": role, "content": content or f"The {role} speaks."}

        def calling(*values: str, content: str = "") -> Json:
            calls = [{"id": v, "type": "function", "function": {"name": "f", "arguments": {"a": v}}} for v in values]
            return {"role": "assistant", "content": content, "tool_calls": calls}

        parameters = {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": ["@ref"]}}}
        tools = [{"type": "function", "function": {"name": "f", "description": "Looks.", "parameters": parameters}}]
        system, user, assistant = said("system"), said("user"), said("assistant")
        call, result = calling("@call"), said("tool", "@result") | {"tool_call_id": "@call"}
        usual = render([system, user, call, result], tools, {})
        knows_calls = "tool_calls" in source

        def lacks(text: str, *messages: Json) -> bool:
            """Whether these messages lose a text. A template that refuses even the usual ones tells nothing."""
            return bool(usual) and text not in render(list(messages), tools, {})

        beside = render([user, calling("@call", content="@text"), result], tools, {})
        is_before = "@call" not in beside or -1 < beside.find("@text") < beside.find("@call")
        return cls(
            knows_calls=knows_calls,
            takes_late_system="@late" in render([system, user, assistant, said("system", "@late"), user], None, {}),
            needs_user=bool(render([system, user], None, {})) and not render([system, assistant], None, {}),
            needs_user_first=knows_calls and lacks("@call", system, call, result, user),
            takes_stray_results=not lacks("@result", user, assistant, result, user),
            takes_parallel_calls=not (knows_calls and lacks("@second", user, calling("@call", "@second"), result)),
            text_beside_call="before" if is_before else "after" if "@text" in beside else "lost",
            shows_references="Looks." not in usual or "@ref" in usual,
            efforts=tuple(effort for effort in EFFORTS if render([user], None, {"reasoning_effort": effort})),
        )

    def nearest_effort(self, effort: Any) -> Any:
        """Agents ask for OpenAI's levels, and a template may refuse those that its model lacks."""
        if effort not in EFFORTS or not self.efforts:
            return effort
        return min(reversed(self.efforts), key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort)))
