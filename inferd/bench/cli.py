"""`inferd bench`."""

import click


@click.group()
def bench() -> None:
    """Measure throughput, first-token time by tier, or a multi-turn load."""
