"""Compiles chat templates. They give the text that transformers gives, several times sooner.

A chat is rendered whole at every turn, since a template may rewrite any earlier message. In a long chat that would
cost more than tokenising what is new, so the sandbox here has short cuts for the few types that templates handle.
At 200 messages they and `_leave_when_idle` each more than halve the time that the next turn takes to prepare.
"""

import json
import re
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, ext, nodes, parser, runtime, sandbox, utils

_DICT_ATTRIBUTES = frozenset(dir(dict))
# Names that the sandbox allows on these types, whatever the value.
_HARMLESS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"}),
    runtime.LoopContext: frozenset({"index", "index0", "first", "last", "previtem", "nextitem"}),
}


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is utils.Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str):
                return value
        return super().getattr(obj, attribute)

    def call(self, context: runtime.Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) in (BuiltinMethodType, runtime.Macro) or obj is utils.Namespace:
            # The compiled template passes its scope along, for callables that ask for the context. These never do.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def compile_template(source: str) -> Template:
    """Raises `TemplateError`."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        _leave_when_idle(loop)
    return environment.from_string(tree)


def _leave_when_idle(loop: nodes.For) -> None:
    """Adds the `break` that a search loop lacks, which makes Gemma's template linear in the number of messages.

    The loop's whole body is `if flag` or `if not flag`, on an attribute of something from outside the loop. If a pass
    takes an empty branch then it changes nothing, so every later pass would take that branch too.
    """
    match loop:
        case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as choice], else_=[], test=None, recursive=False):
            flag = choice.test.node if isinstance(choice.test, nodes.Not) else choice.test
            match flag:
                case nodes.Getattr(node=nodes.Name(name=owner)) if owner not in (item, "loop"):
                    if not choice.body:
                        choice.body = [nodes.Break()]
                    elif not choice.elif_ and not choice.else_:
                        choice.else_ = [nodes.Break()]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, **options)
    # Surrogates are inferd's own signs in a prompt, and must stay as they are.
    return re.sub("[^\0-~\ud800-\udfff]+", lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
