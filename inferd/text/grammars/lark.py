"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from inferd.text.grammars.schemas import Members, Schema

MAX_SCHEMA_CHARS = 4 << 20
_ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Methods return expressions, and add the rules that those need.

    A marker such as `<tool_call>` is a token of its own in most vocabularies, and llguidance matches those only by id.
    """

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._marker = re.compile("(" + ("|".join(map(re.escape, marker_ids)) or "(?!)") + ")")
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._schema_chars = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, key: Hashable, body: Callable[[], str], options: str = "") -> str:
        """One rule for each key. It has its name before `body` is called, so it may be recursive."""
        if key not in self._names:
            name = self._names[key] = f"r{len(self._names)}"
            self._lines.append(f"{name}{options}: {body()}")
        return self._names[key]

    def json(self, schema: Schema, node: object) -> str:
        """The JSON text of a part of a schema. Raises `OverflowError`, as each part may repeat the whole schema."""
        body = schema.json_rule(node)
        self._schema_chars += len(body)
        if self._schema_chars > MAX_SCHEMA_CHARS:
            raise OverflowError
        return self.rule(body, lambda: body)

    def literal(self, text: str) -> str:
        parts = [part for part in self._marker.split(text) if part]
        return " ".join(f"<[{self._marker_ids[p]}]>" if p in self._marker_ids else _quote(p) for p in parts) or '""'

    def text_without(self, *markers: str) -> str:
        if all(marker in self._marker_ids for marker in markers):
            # A range of tokens needs no walk of the vocabulary, and lets the model write its other added tokens.
            return f"<[^{','.join(str(self._marker_ids[marker]) for marker in markers)}]>*"
        return self._terminal(f"{_ANY_TEXT} & ~({_ANY_TEXT} {either(map(_quote, markers))} {_ANY_TEXT})") + "?"

    def text_through(
        self, marker: str, lengths: tuple[int, int | None] = (0, None), without: Sequence[str] = ()
    ) -> str:
        """Any text of such a length, then the marker."""
        shortest, longest = lengths
        text = _ANY_TEXT if lengths == (0, None) else f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"
        if marker not in self._marker_ids:
            body = f"({text} & ~({_ANY_TEXT} {either(map(_quote, without))} {_ANY_TEXT}))" if without else text
            return self.rule((marker, body), lambda: f"{self._terminal(body)} {_quote(marker)}", "[lazy]")
        if text == _ANY_TEXT:
            text = self.text_without(marker, *(other for other in without if other in self._marker_ids))
        return f"{text} {self.literal(marker)}"

    def members(
        self, members: Members, key: Callable[[str], str], any_key: str, value: Callable[[object], str], separator: str
    ) -> str:
        """An object's members in any order, each at most once. A rule's parameter has a bit for each one written."""
        listed = members.required | members.optional
        choices = [
            (f"{self.literal(key(name))} {written}", f"set_bit({bit}) %if bit_clear({bit})")
            for bit, (name, node) in enumerate(listed.items())
            if (written := value(node))
        ]
        if written := value(members.others):
            taken = f" & ~{either(_quote(key(name)) for name in listed)}" if listed else ""
            choices.append((f"{self._terminal(any_key + taken)} {written}", "_"))
        if not choices:
            return '""'
        end = f'"" %if is_ones([0:{len(members.required)}])' if members.required else '""'
        first, rest = f"first{len(self._lines)}", f"rest{len(self._lines)}"
        for name, lead in ((first, ""), (rest, self.literal(separator))):
            steps = [f"{lead} {member} {rest}::{parameter}" for member, parameter in choices]
            self._lines.append(f"{name}::_: " + "\n  | ".join([end, *steps]))
        return f"{first}::0x0"

    def _terminal(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"T{len(self._names)}"
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]


def either(expressions: Iterable[str]) -> str:
    """Nothing if there are no alternatives."""
    choices = " | ".join(dict.fromkeys(filter(None, expressions)))
    return choices and f"({choices})"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
