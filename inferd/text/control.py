"""Keeps users' text from becoming control tokens.

Before a template sees a user's text, each character that could begin a control token is replaced by a stand-in. So
every control token in the rendered prompt begins with a character that the template wrote, however the template joins
or trims what it is given. The stand-ins are surrogates, which valid text never has.
"""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken

_FIRST_STAND_IN = 0xD800
_SURROGATE_ESCAPE = re.compile(r"\\\\|\\u(d[89a-f][0-9a-f]{2})")


class _Escaped(str):
    """A template may print a whole dict, and Python would then write a stand-in as its code."""

    __slots__ = ()

    def __repr__(self) -> str:
        return _SURROGATE_ESCAPE.sub(lambda code: chr(int(code[1], 16)) if code[1] else code[0], super().__repr__())


class ControlTokens:
    def __init__(self, added: Iterable[AddedToken], template: str) -> None:
        self.texts = frozenset(token.content for token in added if _is_control(token, template))
        longest_first = sorted(self.texts, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        starts = sorted({text[0] for text in self.texts})
        self._stand_ins = {start: chr(_FIRST_STAND_IN + index) for index, start in enumerate(starts)}

    def escape(self, text: str) -> str:
        for start, stand_in in self._stand_ins.items():
            text = text.replace(start, stand_in)
        return text

    def escape_within(self, value: Any) -> Any:
        """Escapes every string and key in a JSON value."""
        if isinstance(value, str):
            return value if (escaped := self.escape(value)) == value else _Escaped(escaped)
        if isinstance(value, dict):
            return {self.escape_within(key): self.escape_within(item) for key, item in value.items()}
        return list(map(self.escape_within, value)) if isinstance(value, list) else value

    def unescape(self, text: str) -> str:
        for start, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, start)
        return text


def _is_control(token: AddedToken, template: str) -> bool:
    """Some vocabularies also add ordinary text, such as runs of spaces or `<table>`."""
    text = token.content
    is_markup = token.special or text in template or text.startswith("<|")
    return is_markup and len(text) > 1 and re.match(r"[^\w\s]", text) is not None
