"""`CONFIG FOLDER` runs rank 0 for the server whose socket lies there, and `CONFIG` alone runs another rank."""

import contextlib
import gc
import shutil
import sys
from collections.abc import Iterator

import msgspec
import zmq

from inferd.config import EngineConfig
from inferd.engine.lifeline import end_with_parent, link_address


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Imports make no garbage, and looking for it would take a third of their time."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def main(config_json: str, folder: str | None = None) -> None:
    config = msgspec.json.decode(config_json, type=EngineConfig)
    # torch takes seconds to import, and the parent may die meanwhile, so the imports come after the tie.
    if folder is None:
        end_with_parent(lambda: None)
        with _importing():
            from inferd.engine.ranks import follow_under_torchrun

        follow_under_torchrun(config)
    end_with_parent(lambda: shutil.rmtree(folder, ignore_errors=True))
    link = zmq.Context().socket(zmq.PAIR)
    link.hwm = 0
    with link_address(folder) as address:
        link.connect(address)
        with _importing():
            from inferd.engine.process import serve

        serve(config, link)


main(*sys.argv[1:])
