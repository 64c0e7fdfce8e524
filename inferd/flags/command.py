"""Commands whose flags are read as vLLM reads them."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import click

from inferd.flags.reading import Reading
from inferd.flags.rows import Foreign
from inferd.flags.spellings import Spellings
from inferd.flags.table import ALIASES, TABLE


class Command(click.Command):
    """click gives the defaults, the environment's values and the help; `Reading` gives what was written."""

    foreign: ClassVar[Sequence[Foreign]] = ()
    aliases: ClassVar[Mapping[str, str]] = {}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(arg in ("-h", "--help") or arg.startswith("--help=") for arg in args):
            ctx.meta["lists_all"] = "--help=all" in args
            return super().parse_args(ctx, ["--help"])
        options = [param for param in self.params if isinstance(param, click.Option)]
        reading = Reading(Spellings([*options, *self.foreign], self.aliases), args)
        self.take_arguments(reading)
        if len(reading.problems) > 1:
            raise click.UsageError("\n  ".join([f"{len(reading.problems)} things are wrong:", *reading.problems]), ctx)
        if reading.problems:
            raise click.UsageError(reading.problems[0], ctx)
        for reason, labels in reading.notes.items():
            click.echo(f"note: no effect from {repr(', '.join(labels))[1:-1]}: {reason}", err=True)
        super().parse_args(ctx, [])
        ctx.params |= reading.values
        return []

    def take_arguments(self, reading: Reading) -> None:
        reading.problems += [f"{word[:80]!r} belongs to no flag" for word in reading.arguments]


class ServingCommand(Command):
    """Takes MODEL and the whole table, besides its own flags."""

    foreign = tuple(row for row in TABLE if isinstance(row, Foreign))
    aliases = ALIASES

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += [row for row in TABLE if isinstance(row, click.Option)]

    def take_arguments(self, reading: Reading) -> None:
        if reading.arguments and reading.values.setdefault("model", reading.arguments[0]) == reading.arguments[0]:
            del reading.arguments[0]
        super().take_arguments(reading)
        if not reading.values.get("model") and not reading.problems:
            reading.problems.append("Name one MODEL, a hub name or a folder. It goes before the flags.")

    def invoke(self, ctx: click.Context) -> Any:
        # In vLLM, true stands for the token of the last login, which the hub's client uses anyway.
        if (token := ctx.params["hf_token"]) and token.lower() != "true":
            os.environ["HF_TOKEN"] = token
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["MODEL", *super().collect_usage_pieces(ctx)]

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if not ctx.meta.get("lists_all"):
            formatter.write_paragraph()
            formatter.write_text("--help=all also lists vLLM's other flags, and what becomes of each.")
            return
        for (is_refused, reason), rows in itertools.groupby(self.foreign, lambda row: (row.is_refused, row.reason)):
            with formatter.section(f"{'Refused' if is_refused else 'Accepted with a note'} ({reason})"):
                for row in rows:
                    idle = f"  [accepted: {', '.join(row.idle_values)}]" if is_refused and row.idle_values else ""
                    formatter.write_text(row.name + idle)
