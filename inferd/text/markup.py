"""How a model marks its reasoning and its tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from inferd.text.calls import gemma4, hermes, llama3_json, qwen3_coder
from inferd.text.calls.syntax import CallSyntax

Thinking = Literal["open", "resumed", "possible", "over"]
"""Where a reply begins: at the reasoning's start, in the middle of it, before it, or after it."""


@dataclass(frozen=True)
class ReasoningSyntax:
    open: str
    close: str
    label: str = ""
    """Ordinary text that follows `open`."""


CALL_SYNTAXES = {
    "hermes": hermes.SYNTAX,
    "qwen3_coder": qwen3_coder.SYNTAX,
    "gemma4": gemma4.SYNTAX,
    "llama3_json": llama3_json.SYNTAX,
}
REASONING_SYNTAXES = {
    "qwen3": ReasoningSyntax("<think>", "</think>"),
    "gemma4": ReasoningSyntax("<|channel>", "<channel|>", "thought"),
}
# The first of these that a template contains names the syntax that it teaches.
_CALL_SIGNS = {
    "<function=": "qwen3_coder",
    "<|tool_call>": "gemma4",
    "<tool_call>": "hermes",
    '"parameters": dictionary of argument name': "llama3_json",
}


@dataclass(frozen=True)
class Markup:
    calls: CallSyntax
    knows_calls: bool
    """Otherwise the model calls a tool only when it is made to."""
    reasoning: ReasoningSyntax | None
    marker_ids: Mapping[str, int]
    """The markers that are tokens of their own."""
    added_tokens: Mapping[int, str]

    @classmethod
    def choose(
        cls, template: str, added_ids: Mapping[str, int], calls: str | None = None, reasoning: str | None = None
    ) -> Self:
        """The syntaxes named, or else those that the chat template writes."""
        calls = calls or next((name for sign, name in _CALL_SIGNS.items() if sign in template), None)
        reasoning = reasoning or next((name for name, s in REASONING_SYNTAXES.items() if s.close in template), None)
        call_syntax, thought = CALL_SYNTAXES[calls or "hermes"], REASONING_SYNTAXES[reasoning] if reasoning else None
        markers = [call_syntax.open, *call_syntax.other_markers]
        markers += [thought.open, thought.close] if thought else []
        marker_ids = {marker: added_ids[marker] for marker in markers if marker in added_ids}
        return cls(call_syntax, calls is not None, thought, marker_ids, {id: text for text, id in added_ids.items()})

    def thinking_after(self, prompt: str) -> Thinking:
        end = prompt[-64:].rstrip()
        if self.reasoning is None or end.endswith(self.reasoning.close):
            return "over"
        return "open" if end.endswith(self.reasoning.open + self.reasoning.label) else "possible"
