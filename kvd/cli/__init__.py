"""The `kvd` command. Each subcommand imports what is heavy only when it runs, so that `kvd status` is quick."""

from typing import Any

import click

from kvd.cli import bench, flags, listing, manage, record, replay, reports, run, top
from kvd.errors import KvdError
from kvd.printable import printable
from shm.errors import PoolError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (KvdError, PoolError, OSError) as error:
            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None


@click.group(
    cls=_Commands,
    commands=[
        *run.COMMANDS,
        *reports.COMMANDS,
        listing.ls,
        top.top,
        *manage.COMMANDS,
        bench.bench,
        flags.flags,
        record.record,
        replay.replay,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="kvd-inferd", prog_name="kvd")
def main() -> None:
    """A KV cache daemon that survives crashes and validates every hit."""
