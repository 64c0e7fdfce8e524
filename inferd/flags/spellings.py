"""Finds the row that a name stands for, in all the ways in which vLLM lets it be written."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from inferd.flags.rows import Row, names_of, shape_of

_CLOSE = 0.82
"""The similarity from which a name is suggested: a typing slip or one wrong syllable."""


@dataclass(frozen=True)
class Spelling:
    row: Row
    is_negated: bool = False
    keys: tuple[str, ...] = ()
    """The path into a JSON flag's object."""


class Spellings:
    def __init__(self, rows: Iterable[Row], aliases: Mapping[str, str]) -> None:
        self._known: dict[str, Spelling] = {}
        for row in rows:
            for name in names_of(row):
                if shape_of(row) == "switch":
                    self._known |= {each: Spelling(row, is_negated) for each, is_negated in _switch_names(name)}
                self._known[name] = Spelling(row)
        self._known |= {alias: self.find(name) for alias, name in aliases.items()}

    def find(self, written: str) -> Spelling:
        """Takes underscores for dashes, a prefix that fits one flag, and keys after dots. Raises `ValueError`."""
        name, *keys = written.split(".")
        name = name.replace("_", "-")
        if name not in self._known:
            name = self._complete(name)
        return replace(self._known[name], keys=(*self._known[name].keys, *keys))

    def of_key(self, row: Row, key: str) -> Spelling | None:
        """The row of its own that one key of a JSON flag has, if any."""
        return self._known.get(f"{names_of(row)[0]}.{key}")

    def has_keys(self, row: Row) -> bool:
        return any(name.startswith(f"{names_of(row)[0]}.") for name in self._known)

    def _complete(self, prefix: str) -> str:
        names = [name for name in self._known if name.startswith("--") and "." not in name]
        fitting = sorted(name for name in names if name.startswith(prefix)) if prefix.startswith("--") else []
        if len({self._known[name] for name in fitting}) == 1:
            return fitting[0]
        if fitting:
            raise ValueError(f"this begins several flags, such as {fitting[0]} and {fitting[-1]}")
        close = difflib.get_close_matches(prefix.strip("-")[:80].lower(), [name[2:] for name in names], 1, _CLOSE)
        raise ValueError("there is no such flag" + (f". Did you mean --{close[0]}?" if close else ""))


def _switch_names(name: str) -> list[tuple[str, bool]]:
    """The names of a switch, and whether each means the opposite of `name`."""
    if not name.startswith("--"):
        return []
    is_negated = name.startswith("--no-")
    stem = name.removeprefix("--no-").removeprefix("--")
    verb, _, feature = stem.partition("-")
    names = [(f"--{stem}", is_negated), (f"--no-{stem}", not is_negated)]
    if opposite := {"enable": "disable", "disable": "enable"}.get(verb):
        names.append((f"--{opposite}-{feature}", not is_negated))
    return names
