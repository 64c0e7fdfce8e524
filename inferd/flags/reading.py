"""Reads a command line as vLLM does, and gathers all that is wrong with it."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import click

from inferd.flags.rows import Foreign, Row, names_of, shape_of
from inferd.flags.spellings import Spelling, Spellings
from inferd.flags.values import NoEffect, json_object, suffixed_number

_FLAG = re.compile(r"--?[A-Za-z]")
_UNSET = ("", "None")
"""What vLLM takes for no value, which is also what a template leaves of a variable that is not set."""


class _Given(NamedTuple):
    label: str
    """The flag as it was written, and where, for messages."""
    value: bool | str | list[str]


class Reading:
    """`values` has those of the working flags that were given, by their parameters' names."""

    def __init__(self, spellings: Spellings, args: Iterable[str]) -> None:
        self.arguments: list[str] = []
        self.values: dict[str, Any] = {}
        self.problems: list[str] = []
        self.notes: dict[str, list[str]] = defaultdict(list)
        """The labels of the flags that change nothing, by the reason."""
        self._spellings = spellings
        self._given: dict[Row, _Given] = {}

        uses = self._scan(deque(args))
        for spelling, given in uses:
            if names_of(spelling.row) == ["--config"]:
                self._read_file(str(given.value))
        for spelling, given in uses:
            self._set(spelling, given)
        for row, given in self._given.items():
            try:
                self._judge(row, given)
            except click.BadParameter as error:
                self._refuse(given.label, error.message)
            except NoEffect as reason:
                self.notes[str(reason)].append(given.label)

    def _scan(self, words: deque[str]) -> list[tuple[Spelling, _Given]]:
        def following(most: int) -> list[str]:
            taken: list[str] = []
            while words and len(taken) < most and not _FLAG.match(words[0]):
                taken.append(words.popleft())
            return taken

        uses = []
        while words:
            word = words.popleft()
            if not _FLAG.match(word):
                self.arguments.append(word)
                continue
            name, equals, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            label, *joined = name.split()
            try:
                if joined:
                    raise ValueError("the flag and its value arrived as one word. Make them two, or join them with =")
                spelling = self._spellings.find(name)
            except ValueError as error:
                self._refuse(label, error)
                following(len(words))
                continue
            shape = shape_of(spelling.row)
            texts = [attached] if equals else []
            texts += following({"switch": 0, "value": 1 - len(texts), "values": len(words)}[shape])
            if texts or shape == "switch":
                uses.append((spelling, _Given(label, texts if shape == "values" else texts[0] if texts else True)))
            else:
                self._refuse(label, "it needs a value")
        return uses

    def _read_file(self, path: str) -> None:
        from inferd.flags.config_file import read_entries

        try:
            entries = read_entries(Path(path))
        except ValueError as error:
            self._refuse(f"--config {path}", error)
            return
        for name, line, text, items in entries:
            label = f"{name[2:]} ({Path(path).name}, line {line})"
            try:
                spelling = self._spellings.find(name)
                if names_of(spelling.row) == ["--config"]:
                    raise ValueError("one file cannot name another")
            except ValueError as error:
                self._refuse(label, error)
                continue
            if names_of(spelling.row) == ["--model"] and self.arguments:
                continue
            # A list's flag judges an empty value itself, or an `api-key:` that was left blank would open the server.
            if shape_of(spelling.row) == "values":
                if items != []:
                    self._set(spelling, _Given(label, items or [text]))
            elif text:
                self._set(spelling, _Given(label, text))

    def _set(self, spelling: Spelling, given: _Given) -> None:
        """The last use of a flag wins, but dotted keys add to its object."""
        row, (label, value) = spelling.row, given
        try:
            if spelling.keys:
                if shape_of(row) != "value":
                    raise ValueError("only a JSON flag has keys")
                earlier = json_object(str(self._given[row].value)) if row in self._given else {}
                value = json.dumps(_with_key(earlier, spelling.keys, str(value)))
            elif shape_of(row) == "switch":
                value = click.BOOL.convert(value, None, None) != spelling.is_negated
            if self._spellings.has_keys(row) and value not in _UNSET:
                value = json.dumps(self._without_own_rows(row, label, json_object(str(value))))
            self._given[row] = _Given(label, value)
        except (ValueError, RecursionError, click.BadParameter) as error:
            self._refuse(label, error)

    def _without_own_rows(self, row: Row, label: str, fields: dict[str, Any]) -> dict[str, Any]:
        """Sets the keys that have rows of their own, and returns the others."""
        others = {}
        for key, value in fields.items():
            if own := self._spellings.of_key(row, key):
                self._set(own, _Given(label if key in label else f"{label}.{key}", str(value)))
            elif value:
                others[key] = value
        return others

    def _judge(self, row: Row, given: _Given) -> None:
        value = given.value
        if isinstance(row, Foreign):
            if value in (*_UNSET, "{}", [""], *row.idle_values) or (value is False and row.is_refused):
                return
            raise click.BadParameter(row.reason) if row.is_refused else NoEffect(row.reason)
        if isinstance(value, list):
            self.values[str(row.name)] = tuple(row.type.convert(each, row, None) for each in value)
        elif value not in _UNSET:
            self.values[str(row.name)] = row.type.convert(value, row, None)

    def _refuse(self, label: str, cause: object) -> None:
        self.problems.append(f"{repr(label[:200])[1:-1]}: {cause}")


def _with_key(fields: dict[str, Any], keys: tuple[str, ...], text: str) -> dict[str, Any]:
    """Sets a nested key. One that ends in `+` adds the text's comma-separated items to a list."""
    key = keys[0]
    if keys[1:]:
        inner = fields.get(key)
        return fields | {key: _with_key(inner if isinstance(inner, dict) else {}, keys[1:], text)}
    if key.endswith("+"):
        items = fields.get(key[:-1])
        return fields | {key[:-1]: (items if isinstance(items, list) else []) + text.split(",")}
    try:
        return fields | {key: json.loads(text)}
    except ValueError:
        number = suffixed_number(text)
        return fields | {key: text if number is None else number}
