"""Turns the grammar of a text, in Lark or as a regular expression, into a pattern for a JSON schema.

llguidance could embed a Lark grammar as it is, but only a regular expression can be kept from running past the end of
an argument, or be written with JSON's escapes. A grammar in which no rule reaches itself is one.
"""

import json
import re
import time
from collections import deque
from collections.abc import Iterator

from inferd.text.conversation import TextGrammar
from inferd.text.effort import current_effort
from inferd.text.grammars.patterns import MAX_PATTERN_CHARS, from_rust

MAX_DEFINITION_CHARS = 32 << 10

_WORD = re.compile(
    r"""(?P<skipped>[ \t\r]+|(?://|\#)[^\n]*)
    |"(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\])+/[a-z]*|[A-Za-z_][\w-]*(?<!-)|%[a-z]+|[0-9]+|->|\.\.|.""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_COUNTS = re.compile(r"~(\d+)(?:\.\.(\d+))?|\{(\d*)(,?)(\d*)\}")
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:{_DECIMAL}(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)"
_UNSIGNED = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|[0-9]+)"}
_COMMON = {
    **_UNSIGNED,
    **{f"SIGNED_{name}": f"[+-]?{number}" for name, number in _UNSIGNED.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9A-Fa-f]", "DECIMAL": _DECIMAL, "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"'},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+"},
    **{"CNAME": "[A-Za-z_][A-Za-z0-9_]*", "WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+"},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
    **{"SH_COMMENT": "#.*", "CPP_COMMENT": "//.*", "SQL_COMMENT": "--.*", "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/"},
}
"""The terminals of `%import common`."""


def as_pattern(grammar: TextGrammar) -> str | None:
    """None if it is broken, recursive or too large, or if the request's time for its schemas is spent."""
    effort, started_s = current_effort(), time.thread_time()
    effort.check()
    if len(grammar.definition) > MAX_DEFINITION_CHARS or effort.trials_cpu_s <= 0:
        return None
    try:
        whole = _Translator(grammar.definition).whole() if grammar.syntax == "lark" else from_rust(grammar.definition)
        return f"^{whole}$"
    except (ValueError, RecursionError):
        return None
    finally:
        effort.trials_cpu_s -= time.thread_time() - started_s


class _Translator:
    """Methods take words from the left and return a regular expression. They raise `ValueError`."""

    def __init__(self, definition: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._translated: dict[str, str] = {}
        ignored = []
        for first, *rest in _statements(definition):
            if first == "%ignore":
                ignored.append(rest)
            elif first == "%import":
                self._import(" ".join(rest))
            else:
                self._define(first, rest)
        self._gap = ""
        """What may stand around the terminals of a rule."""
        if ignored:
            self._gap = f"(?:{'|'.join(self._body(words, False) for words in ignored)})*"

    def whole(self) -> str:
        return self._named("start") + self._gap

    def _import(self, statement: str) -> None:
        if one := re.fullmatch(r"common \. (\w+)(?: -> (\w+))?", statement):
            names = {one[2] or one[1]: one[1]}
        elif several := re.fullmatch(r"common \( (\w+(?: , \w+)*) \)", statement):
            names = {name: name for name in several[1].split(" , ")}
        else:
            raise ValueError("only common can be imported")
        self._translated |= {name: _COMMON[known] for name, known in names.items() if known in _COMMON}

    def _define(self, name: str, words: list[str]) -> None:
        colon = words.index(":")
        # A priority chooses between parses, and changes no text's validity.
        if name in self._bodies or not re.fullmatch(r"(\.-?\d+)?", "".join(words[:colon])):
            raise ValueError("a name is defined twice, or with options")
        self._bodies[name] = words[colon + 1 :]

    def _named(self, name: str) -> str:
        if name not in self._translated:
            if name not in self._bodies:
                raise ValueError("a name is unknown, or reaches itself")
            self._translated[name] = self._body(self._bodies.pop(name), not name.isupper())
        return self._translated[name]

    def _body(self, words: list[str], is_rule: bool) -> str:
        return self._choices(deque([*words, "\n"]), "\n", is_rule)

    def _choices(self, words: deque[str], end: str, is_rule: bool) -> str:
        text, has_choices = "", False
        while (word := words.popleft()) != end:
            if word == "|":
                text, has_choices = text + "|", True
            elif word == "->" and _NAME.fullmatch(words[0]):
                words.popleft()
            else:
                text += _repeated(self._atom(word, words, is_rule), words)
            if len(text) > MAX_PATTERN_CHARS:
                raise ValueError("the grammar is too large")
        return f"(?:{text})" if has_choices else text

    def _atom(self, word: str, words: deque[str], is_rule: bool) -> str:
        if word == "(":
            return self._choices(words, ")", is_rule)
        if word == "[":
            return f"(?:{self._choices(words, ']', is_rule)})?"
        if _NAME.fullmatch(word) and not word.isupper():
            return self._named(word)
        return self._gap * is_rule + self._terminal(word, words)

    def _terminal(self, word: str, words: deque[str]) -> str:
        if _NAME.fullmatch(word):
            return self._named(word)
        if word[0] == "/":
            return from_rust(*word[1:].rsplit("/", 1))
        literal = _literal(word.removesuffix("i"))
        if words[0] == "..":
            words.popleft()
            return rf"[\x{{{ord(_single(literal)):x}}}-\x{{{ord(_single(_literal(words.popleft()))):x}}}]"
        escaped = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", literal)
        return f"(?i:{escaped})" if word.endswith("i") else escaped


def _statements(definition: str) -> Iterator[list[str]]:
    """The words of each line, and of those after it that begin with `|`."""
    words: list[str] = []
    has_ended = False
    for found in _WORD.finditer(definition):
        if found[0] in ('"', "/"):  # Going on would search for an end from each further one.
            raise ValueError("a string or a regular expression has no end")
        if found[0] == "\n":
            has_ended = True
        elif not found["skipped"]:
            if has_ended and words and found[0] != "|":
                yield words
                words = []
            if words or found[0] not in ("?", "!"):  # Before a rule's name, these only shape its parse tree.
                words.append(found[0])
            has_ended = False
    if words:
        yield words


def _repeated(atom: str, words: deque[str]) -> str:
    if words[0] in ("?", "*", "+"):
        return f"(?:{atom}){words.popleft()}"
    if words[0] not in ("~", "{"):
        return atom
    written = words.popleft()
    while not written.endswith("}") and (words[0].isdecimal() or words[0] in ("..", ",", "}")):
        written += words.popleft()
    if not (counts := _COUNTS.fullmatch(written)):
        raise ValueError("a repetition has no counts")
    fewest, most = (counts[1], counts[2] or counts[1]) if counts[1] else (counts[3], counts[5 if counts[4] else 3])
    return f"(?:{atom}){{{fewest or 0},{most}}}"


def _literal(word: str) -> str:
    if word[0] != '"':
        raise ValueError("this part of Lark is not supported")
    text: str = json.loads(
        re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], word), strict=False
    )
    text.encode()  # It refuses half of a surrogate pair.
    return text


def _single(literal: str) -> str:
    if len(literal) != 1:
        raise ValueError("a range is between two characters")
    return literal
