"""Tables and JSON for the terminal."""

import itertools
import unicodedata
from collections.abc import Iterable, Sequence

import click
import msgspec

from kvd.printable import printable

_NARROWEST = 9  # so that a size such as 999.9 MiB is never cut


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def clip(text: str, columns: int) -> str:
    if _width(text) <= columns:
        return text
    return text[: sum(end < columns for end in itertools.accumulate(map(_width, text)))] + "…"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], columns: int | None = None) -> str:
    """To fit a terminal of `columns`, the widest cells are cut."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    while columns and sum(widths) + 2 * (len(widths) - 1) > columns and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    return "\n".join("  ".join(map(_fill, row, widths)).rstrip() for row in cells)


def _fill(text: str, columns: int) -> str:
    text = clip(text, columns)
    return text + " " * (columns - _width(text))


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def amount(count: int) -> str:
    for letter, unit in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= unit:
            return f"{count / unit:.1f}{letter}"
    return str(count)


def duration(seconds: float) -> str:
    for unit, unit_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_s:
            return f"{seconds / unit_s:.1f} {unit}"
    return f"{seconds:.0f} s"


def echo_json(value: object, *, indent: int | None = 2) -> None:
    import json  # Unlike msgspec, it escapes every control character.

    click.echo(json.dumps(msgspec.to_builtins(value), indent=indent))
