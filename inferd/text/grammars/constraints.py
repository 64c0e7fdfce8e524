"""The grammar of a whole reply: its reasoning, then its answer or its tool calls."""

from dataclasses import dataclass, field
from typing import Any

from inferd.text.calls.syntax import Tools
from inferd.text.conversation import Tool
from inferd.text.errors import InputError
from inferd.text.grammars.lark import Lark, either
from inferd.text.grammars.schemas import Schema, members
from inferd.text.grammars.trial import TOO_COMPLEX, grammar_problem
from inferd.text.markup import Markup, Thinking
from inferd.text.nesting import check_depth


@dataclass(frozen=True)
class Constraints:
    answer: str | None = None
    """A Lark expression for the content. None leaves it free."""
    tools: Tools = field(default_factory=dict)
    """Those that may be called."""
    must_call: bool = False
    must_not_call: bool = False
    parallel_calls: bool = True


def answer_rule(root: dict[str, Any], strict: bool, field: str) -> str:
    """The Lark expression for an answer that is JSON of this schema, which lies at `field` in the request."""
    check_depth(root, field)
    schema = Schema(root, strict)
    if problem := schema.problem():
        raise InputError(field, problem)
    return schema.json_rule(schema.root)


def tool_schema(tool: Tool, field: str, forced: bool) -> Schema:
    """What to enforce of a tool's arguments, whose schema lies at `field` in the request."""
    root: dict[str, Any] = {"type": "object"} | (tool.parameters or {"properties": {}})
    problem = Schema(root, bool(tool.strict)).problem()
    if not problem and root["type"] != "object":
        problem = "the arguments must be of type object"
    if problem and (forced or tool.strict or problem == TOO_COMPLEX):
        raise InputError(field, problem)
    if problem:
        # Agents bring tools from many sources, and one loose schema should not stop the whole chat.
        return Schema({"type": "object"})
    known = members(root)
    if known and known.others is False and known.required.keys() <= root.get("properties", {}).keys():
        root["additionalProperties"] = False
    return Schema(root, bool(tool.strict))


def reply_grammar(markup: Markup, thinking: Thinking, wanted: Constraints) -> str | None:
    """None if any reply will do."""
    lark, syntax = Lark(markup.marker_ids), markup.calls
    if not wanted.tools:
        if wanted.answer:
            return lark.grammar(_after_reasoning(lark, markup, thinking, wanted.answer, []))
        return lark.grammar(lark.text_without(syntax.open)) if wanted.must_not_call else None

    try:
        functions = either(syntax.grammar(lark, name, schema) for name, schema in wanted.tools.items())
    except (RecursionError, OverflowError) as error:
        raise InputError("tools", "their schemas are too large, or nested too deeply") from error
    opening, call = lark.literal(syntax.open), lark.rule("call", lambda: f"{functions} {lark.literal(syntax.close)}")
    calls = f"{call} ({lark.literal(syntax.separator)} {opening} {call})*" if wanted.parallel_calls else call
    if wanted.must_call or wanted.answer:
        body = either([f"{opening} {calls}", "" if wanted.must_call else wanted.answer or ""])
        grammar = lark.grammar(_after_reasoning(lark, markup, thinking, body, [syntax.open]))
    else:
        grammar = lark.grammar(f"{lark.text_without(syntax.open)} | {lark.text_through(syntax.open)} {calls}")
    if problem := grammar_problem(grammar):
        raise InputError("tools", f"their schemas cannot be enforced: {problem}")
    return grammar


def _after_reasoning(lark: Lark, markup: Markup, thinking: Thinking, body: str, forbidden: list[str]) -> str:
    if markup.reasoning is None or thinking == "over":
        return body
    thought = lark.text_through(markup.reasoning.close, without=forbidden) + r" /\n{1,2}/?"
    if thinking == "open":
        return f"{thought} {body}"
    return f"({lark.literal(markup.reasoning.open + markup.reasoning.label)} {thought})? {body}"
