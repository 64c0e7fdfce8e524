"""The grammar of a whole reply: its reasoning, then its answer or its tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from inferd.text.calls.syntax import Tools
from inferd.text.conversation import Tool
from inferd.text.errors import InputError
from inferd.text.grammars.dialects import Node, rewritten
from inferd.text.grammars.grammar import Grammar
from inferd.text.grammars.lark import ANY_TEXT, Lark, either, not_beginning, quote, without
from inferd.text.grammars.schemas import Schema
from inferd.text.grammars.text_grammars import as_pattern
from inferd.text.grammars.trial import grammar_problem
from inferd.text.markup import Markup, Thinking
from inferd.text.nesting import check_depth

_ANY_ARGUMENTS = Schema({"type": "object"})
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_JSON_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|[,:] |.')


@dataclass(frozen=True)
class Constraints:
    answer: str | None = None
    """A Lark expression for the content. None leaves it free."""
    tools: Tools = field(default_factory=dict)
    """Those that may be called."""
    must_call: bool = False
    must_not_call: bool = False
    parallel_calls: bool = True
    thinking_budget: int | None = None
    """After this many tokens of reasoning the model is made to end it."""


def answer_rule(root: dict[str, Any], strict: bool, field: str) -> str:
    """The Lark expression for an answer that is JSON of this schema, which lies at `field` in the request.

    Its members keep their order: the prompt may not show the schema, and then only the masks can teach it.
    """
    check_depth(root, field)
    return _checked(Schema(root, strict), field).json_rule()


def tool_schema(tool: Tool, field: str) -> Schema:
    """What to enforce of a tool's arguments, whose schema lies at `field` in the request."""
    root: Node = {"type": "object"} | (tool.parameters or {"additionalProperties": False})
    for name, grammar in tool.grammars.items():
        if pattern := as_pattern(grammar):
            root["properties"] = root["properties"] | {name: root["properties"][name] | {"pattern": pattern}}
    schema = Schema(root, bool(tool.strict))
    if not tool.strict:
        return schema  # Agents bring tools from many sources, and no loose schema should stop the chat.
    if _checked(schema, field).root.get("type") != "object":
        raise InputError(field, "the arguments must be of type object")
    return schema


def _checked(schema: Schema, field: str) -> Schema:
    """The schema as llguidance's own compiler can enforce it."""

    def without_hard_pattern(node: Node) -> Node:
        if isinstance(pattern := node.get("pattern"), str):
            alone = Schema({key: node[key] for key in _STRING_RULES if key in node} | {"type": "string"})
            if problem := grammar_problem(f"start: {alone.json_rule()}", [""]):
                if schema.strict:
                    raise InputError(field, f"the pattern {pattern[:100]!r}: {problem}")
                del node["pattern"]
        return node

    schema = Schema(rewritten(schema.root, without_hard_pattern), schema.strict)
    if problem := grammar_problem(f"start: {schema.json_rule()}"):
        raise InputError(field, problem)
    return schema


def reply_grammar(markup: Markup, thinking: Thinking, wanted: Constraints) -> Grammar | None:
    """None if any reply will do."""
    if not wanted.tools:
        return _ReplyGrammar(markup, thinking, wanted, {}).whole()
    # Where the loose schemas are too much, their tools take any arguments. The parser still knows their types.
    loosened = {name: schema if schema.strict else _ANY_ARGUMENTS for name, schema in wanted.tools.items()}
    is_loose = not any(schema.strict for schema in wanted.tools.values())
    exact = wanted.tools if markup.knows_calls else {name: _closed(schema) for name, schema in wanted.tools.items()}
    for tools in (exact, loosened):
        try:
            for schema in wanted.tools.values():
                schema.derived(markup.calls.study)
            grammar = _ReplyGrammar(markup, thinking, wanted, tools).whole()
            assert grammar and grammar.lark
            problem = "" if is_loose and tools is loosened else grammar_problem(grammar.lark)
        except (RecursionError, OverflowError):
            problem = "they are too large, or nested too deeply"
        except ValueError as error:
            problem = str(error)
        if not problem:
            return grammar
    raise InputError("tools", f"their schemas cannot be enforced: {problem}")


def _closed(schema: Schema) -> Schema:
    """A model that has not learnt to call tools would make up further arguments for ever."""
    root = schema.root
    is_plain = isinstance(root.get("properties"), dict) and root.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf"))
    return Schema({"additionalProperties": False} | root, schema.strict) if is_plain else schema


class _ReplyGrammar:
    def __init__(self, markup: Markup, thinking: Thinking, wanted: Constraints, tools: Mapping[str, Schema]) -> None:
        self._markup, self._syntax, self._wanted, self._tools = markup, markup.calls, wanted, tools
        self._thought = markup.reasoning if thinking != "over" else None
        self._is_thinking = thinking != "possible"
        self._lark = Lark(markup.marker_ids)
        triggers = self._syntax.triggers
        heads = [head for name in tools for head in self._syntax.heads(name) if not head.startswith(triggers)]
        self._no_call = not_beginning([*triggers, *heads])

    def whole(self) -> Grammar | None:
        wanted, ids, tag = self._wanted, self._markup.marker_ids, self._syntax.open
        is_fixed, budget = wanted.must_call or bool(wanted.answer), self._budget()
        banned = (ids[tag],) if wanted.must_not_call and tag in ids and not is_fixed else ()
        if not (is_fixed or self._tools or budget or (wanted.must_not_call and not banned)):
            return Grammar(banned=banned, binding=False) if banned else None
        body = self._fixed_answer() if is_fixed else self._free_answer()
        grammar = self._lark.grammar(self._after_reasoning(body, is_fixed) if is_fixed or budget else body)
        binding = bool(wanted.answer) or any(schema.strict for schema in self._tools.values())
        return replace(grammar, banned=banned, budget=budget, binding=binding)

    def _budget(self) -> tuple[int, int] | None:
        if self._thought is None or self._wanted.thinking_budget is None:
            return None
        if self._thought.close not in self._markup.marker_ids:
            raise InputError("thinking_token_budget", f"this needs a tokenizer with a token for {self._thought.close}")
        # Where the model opens its reasoning itself, that token comes on top.
        return self._wanted.thinking_budget + (not self._is_thinking), self._markup.marker_ids[self._thought.close]

    def _fixed_answer(self) -> str:
        calls = f"{self._opening()} {self._calls()}" if self._tools else ""
        return either([calls, "" if self._wanted.must_call else self._wanted.answer or ""])

    def _free_answer(self) -> str:
        lark, tag = self._lark, self._syntax.open
        if not self._tools:
            spells_tag = self._wanted.must_not_call and tag not in self._markup.marker_ids
            return lark.lexeme(without(ANY_TEXT, [tag] * spells_tag))
        if self._syntax.may_be_bare:
            return f"({lark.lexeme(self._no_call)} | ({lark.through(self._no_call, tag)})? {self._calls()})"
        call = f"{self._through_tag()} {self._call()}"
        return f"({call})* {self._prose()}" if self._wanted.parallel_calls else f"({call} | {self._prose()})"

    def _after_reasoning(self, body: str, is_fixed: bool) -> str:
        lark, syntax = self._lark, self._thought
        if syntax is None:
            return body
        body = lark.named(body)
        closed = [lark.through(ANY_TEXT, syntax.close)]
        other_ends = [] if is_fixed else [self._prose()]
        if self._tools:
            closed.append(f"{self._through_tag()} {lark.through(self._no_call, syntax.close)}")
            goes_on = self._wanted.parallel_calls and not is_fixed and not self._syntax.may_be_bare
            other_ends.append(f"{self._through_tag()} " + (f"{self._call()} {body}" if goes_on else self._calls()))
        gap = r"/\n{1,2}/?" if is_fixed else ""
        reasoning = either([f"{either(closed)} {gap} {body}", *other_ends])
        if self._is_thinking:
            return reasoning
        space, label = "" if is_fixed else r"/[ \t\r\n]+/?", syntax.label and quote(syntax.label)
        return f"{space} {lark.marker(syntax.open)} {label} {reasoning} | {body}"

    def _prose(self) -> str:
        """Text that begins no call."""
        mentioning = f"{self._through_tag()} {self._lark.lexeme(self._no_call)}" if self._tools else ""
        return either([self._lark.lexeme(ANY_TEXT), mentioning])

    def _through_tag(self) -> str:
        """Text that ends with a call's tag, and may have mentioned it before."""
        lark, tag = self._lark, self._syntax.open
        return lark.named(f"{lark.through(ANY_TEXT, tag)} ({lark.through(self._no_call, tag)})*")

    def _opening(self) -> str:
        return self._lark.marker(self._syntax.open) + "?" * self._syntax.may_be_bare

    def _calls(self) -> str:
        separator = self._syntax.separator and quote(self._syntax.separator)
        further = f"({separator} {self._opening()} {self._call()})*" if self._wanted.parallel_calls else ""
        return f"{self._call()} {further}"

    def _call(self) -> str:
        """All of a call but its tag."""

        def written(head: str) -> str:
            # A bare call and a JSON answer begin alike, so they must be made of the same lexemes.
            is_like_answer = self._syntax.may_be_bare and self._wanted.answer
            return " ".join(map(quote, _JSON_LEXEME.findall(head))) if is_like_answer else quote(head)

        def function(name: str, schema: Schema) -> str:
            arguments = self._lark.rule(schema, lambda: self._syntax.grammar(self._lark, schema))
            return f"{either(map(written, self._syntax.heads(name)))} {arguments}"

        return self._lark.rule("call", lambda: either(function(*each) for each in self._tools.items()))
