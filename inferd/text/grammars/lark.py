"""Writes grammars in llguidance's dialect of Lark.

Its lexer takes the longest lexeme and never goes back. So where two lexemes may begin at one place, the shorter one is
lost as soon as the text runs on into the longer. A marker that is a token of its own ends every lexeme.
"""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from inferd.text.effort import current_effort
from inferd.text.grammars.grammar import SPECIAL_NAMES, Grammar

ANY_TEXT = "/(?s:.*)/"
MAX_GRAMMAR_CHARS = 2 << 20
WRITING_CPU_S = 1.0


class Lark:
    """Methods return expressions, and add the rules that those need. They raise `OverflowError` when it gets too much.

    A `text` is an expression of literals and regular expressions alone, which can be matched as one lexeme.
    """

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._chars = 0
        self._effort = current_effort()
        self._deadline_s = time.thread_time() + WRITING_CPU_S

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([f"start: {start}", *self._lines]), tuple(self._marker_ids.values()))

    def rule(self, key: object, body: Callable[[], str], options: str = "") -> str:
        """One rule for each key. It has its name before `body` is called, so it may be recursive."""
        if key not in self._names:
            name = self._names[key] = f"r{len(self._names)}"
            self._add(f"{name}{options}: {body()}")
        return self._names[key]

    def rule_with_bits(self, key: object, choices: Callable[[str], Iterable[str]]) -> str:
        """A rule with a parameter of 64 bits. `choices` is given the rule's name."""
        return self.rule(key, lambda: "\n  | ".join(choices(self._names[key])), "::_")

    def named(self, expression: str) -> str:
        return self.rule(("named", expression), lambda: expression)

    def lexeme(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = f"T{len(self._names)}"
            self._add(f"{self._names[text]}: {text}")
        return self._names[text]

    def shortest(self, text: str) -> str:
        """A lexeme that ends at its first match, and then wins over all others."""
        return self.rule(("shortest", text), lambda: self.lexeme(text), "[lazy]")

    def marker(self, marker: str) -> str:
        return SPECIAL_NAMES[list(self._marker_ids).index(marker)] if marker in self._marker_ids else quote(marker)

    def through(self, text: str, marker: str) -> str:
        if marker in self._marker_ids:
            return f"{self.lexeme(text)} {self.marker(marker)}"
        return self.shortest(f"({text}) {quote(marker)}")

    def _add(self, line: str) -> None:
        self._effort.check()
        self._chars += len(line)
        if self._chars > MAX_GRAMMAR_CHARS or time.thread_time() > self._deadline_s:
            raise OverflowError
        self._lines.append(line)


def either(expressions: Iterable[str]) -> str:
    """Nothing if there are no alternatives."""
    choices = " | ".join(dict.fromkeys(filter(None, expressions)))
    return choices and f"({choices})"


def quote(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", "\\u007f")


def containing(literals: Sequence[str]) -> str:
    return f"({ANY_TEXT} {either(map(quote, literals))} {ANY_TEXT})"


def without(text: str, literals: Sequence[str]) -> str:
    return f"({text} & ~{containing(literals)})" if literals else text


def not_beginning(literals: Sequence[str]) -> str:
    return f"({ANY_TEXT} & ~({either(map(quote, literals))} {ANY_TEXT}))" if literals else ANY_TEXT
