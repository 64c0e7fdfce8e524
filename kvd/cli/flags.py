"""`kvd flags ENGINE`: the arguments that make another engine use kvd."""

from pathlib import Path

import click

from kvd.cli.options import with_directory
from kvd.engines import sglang, vllm


@click.group()
def flags() -> None:
    """Print the arguments that make another engine use kvd. No daemon has to run."""


@flags.command("vllm")
@click.option(
    "--blocks-per-chunk", type=click.IntRange(1, 256), default=1, help="vLLM's blocks in one object.  [default: 1]"
)
@with_directory
def vllm_flags(directory: Path, blocks_per_chunk: int) -> None:
    """For: vllm serve MODEL $(kvd flags vllm)"""
    click.echo(" ".join(vllm.arguments(directory, blocks_per_chunk)))


@flags.command("sglang")
@with_directory
def sglang_flags(directory: Path) -> None:
    """For: python -m sglang.launch_server --model-path MODEL $(kvd flags sglang)"""
    click.echo(" ".join(sglang.arguments(directory)))
