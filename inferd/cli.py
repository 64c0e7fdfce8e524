"""The `inferd` command. Each subcommand imports what it needs, so that `--help` and a wrong flag answer at once."""

import logging
import os
import sys
from typing import Any

import click

from inferd.bench.cli import bench
from inferd.errors import StartupError
from inferd.flags.command import ServingCommand
from inferd.flags.settings import engine_config, server_settings
from inferd.flags.values import SIZE


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="kvd-inferd", prog_name="inferd")
def main() -> None:
    """An LLM server with the OpenAI and Anthropic APIs, whose KV cache lives in kvd."""
    logging.basicConfig(format="%(asctime)s inferd: %(message)s", datefmt="%H:%M:%S")
    for package in ("inferd", "kvd"):
        logging.getLogger(package).setLevel(logging.INFO)


@main.command(cls=ServingCommand)
def serve(**flags: Any) -> None:
    """Serve MODEL, a hub name or a folder of safetensors."""
    config = engine_config(flags)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        from inferd.engine.ranks import follow_under_torchrun

        follow_under_torchrun(config)
        return
    _keep_torch_out()
    import uvloop

    from inferd.api import server
    from inferd.engine.client import EngineDeadError

    try:
        uvloop.run(server.serve(config, server_settings(flags, config)))
    except EngineDeadError as error:
        raise click.ClickException(str(error)) from None


@main.command(cls=ServingCommand)
@click.option("--gpu-memory", type=SIZE, help="The memory of one GPU to plan for, such as 80G.")
def plan(gpu_memory: int | None, **flags: Any) -> None:
    """Print where memory would go when serving MODEL. Needs only its config.json, and no GPU."""
    config = engine_config(flags)
    from inferd.engine.planning import describe

    click.echo(describe(config, gpu_memory))


def _keep_torch_out() -> None:
    """transformers imports torch wherever it finds it, which costs seconds and memory."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())


main.add_command(bench)
