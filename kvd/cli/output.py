"""Tables and JSON for the terminal."""

from collections.abc import Iterable, Sequence

import click
import msgspec


def printable(text: str) -> str:
    """Engines choose names, and these must not reach a terminal as control sequences."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def duration(seconds: float) -> str:
    for unit, unit_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_s:
            return f"{seconds / unit_s:.1f} {unit}"
    return f"{seconds:.0f} s"


def echo_json(value: object, *, indent: int | None = 2) -> None:
    import json  # Unlike msgspec, it escapes every control character.

    click.echo(json.dumps(msgspec.to_builtins(value), indent=indent))
