"""The three kinds of row in the table of flags."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import click

Shape = Literal["switch", "value", "values"]


@dataclass(frozen=True)
class Foreign:
    """A flag of vLLM's that inferd does not act on."""

    name: str
    shape: Shape
    reason: str
    is_refused: bool
    idle_values: tuple[str, ...] = ()
    """Values that ask for nothing, which are accepted in silence."""


Row = click.Option | Foreign


def works(*names: str, **settings: Any) -> click.Option:
    """A flag that inferd acts on. With `multiple`, it takes all the values up to the next flag."""
    return click.Option(names, **settings)


def noted(reason: str, flags: str) -> Iterator[Foreign]:
    """Flags that are accepted with a note, since they can change neither an answer nor a guarantee."""
    return (_foreign(word, reason, is_refused=False) for word in flags.split())


def refused(reason: str, flags: str) -> Iterator[Foreign]:
    """Flags that stop the start. The reason also says what to do."""
    return (_foreign(word, reason, is_refused=True) for word in flags.split())


def shape_of(row: Row) -> Shape:
    if isinstance(row, Foreign):
        return row.shape
    return "switch" if row.is_flag else "values" if row.multiple else "value"


def names_of(row: Row) -> list[str]:
    return [row.name] if isinstance(row, Foreign) else row.opts


def _foreign(word: str, reason: str, is_refused: bool) -> Foreign:
    """`--a` is a switch, `--a...` takes several values, `--a=` takes one, and in `--a=x,y` these ask for nothing."""
    name, equals, idle_values = word.partition("=")
    if equals:
        return Foreign(name, "value", reason, is_refused, tuple(filter(None, idle_values.split(","))))
    return Foreign(name.removesuffix("..."), "values" if name.endswith("...") else "switch", reason, is_refused)
