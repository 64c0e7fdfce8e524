"""The `kvd record` command."""

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import click

from kvd.admin import Admin
from kvd.cli.manage import find_namespace
from kvd.cli.options import with_directory
from kvd.errors import KvdError
from kvd.printable import printable
from kvd.sizing.events import Asked, Reader
from kvd.sizing.recording import Recorder

_POLL_S = 0.2


@click.command()
@with_directory
@click.argument("trace", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--namespace", metavar="NAME", help="The namespace or model to follow.  [default: the first in use]")
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many prompts.")
@click.option("--seconds", type=click.FloatRange(0), help="Stop after this long.")
def record(directory: Path, trace: Path, namespace: str | None, count: int | None, seconds: float | None) -> None:
    """Write the prompts' lengths and shared prefixes, without text, to a new file for `kvd replay`, until Ctrl-C."""
    deadline_s, reader = time.monotonic() + (math.inf if seconds is None else seconds), Reader(None)
    with Admin(directory) as admin:
        namespace = namespace and find_namespace(admin, namespace)
        reader.read(admin)
        try:
            descriptor = os.open(trace, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise KvdError(f"cannot create {trace}: {error.strerror}") from None
        click.echo(f"recording to {printable(str(trace))}", err=True)
        terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
        with open(descriptor, "wb") as file, suppress(KeyboardInterrupt):
            recorder = Recorder(file, namespace)
            try:
                while recorder.prompts != count and time.monotonic() < deadline_s:
                    events = reader.read(admin)
                    for event in events:
                        if isinstance(event, Asked) and recorder.prompts != count:
                            recorder.take(event)
                    file.flush()
                    time.sleep(0 if events else _POLL_S)
            finally:
                signal.signal(signal.SIGTERM, terminate)
                _report(recorder, reader.lost)


def _report(recorder: Recorder, lost: int) -> None:
    click.echo(
        f"recorded {recorder.prompts} prompts" + f" of {printable(recorder.namespace or '')}" * bool(recorder.prompts)
    )
    if recorder.passed_over:
        click.echo(f"passed over {recorder.passed_over} of other namespaces; choose one with --namespace")
    if lost:
        click.echo(f"Warning: {lost} requests came too fast to be recorded", err=True)
