"""The preamble of the header table, which gives the format of the whole directory."""

import struct
from pathlib import Path

from shm.errors import PoolError

VERSION = 1
_LAYOUT = struct.Struct("<8sI52x")
_MAGIC = b"kvdtable"
PREAMBLE = _LAYOUT.pack(_MAGIC, VERSION)


def check_version(headers: Path) -> None:
    """Refuses another release's table. One without the magic is only damaged, and its records speak for themselves."""
    try:
        with headers.open("rb") as file:
            magic, version = _LAYOUT.unpack(file.read(_LAYOUT.size).ljust(_LAYOUT.size, b"\0"))
    except FileNotFoundError:
        return
    if magic == _MAGIC and version != VERSION:
        raise PoolError(
            f"the pool in {headers.parent} has format version {version}, and this kvd reads version {VERSION}; "
            f"run the release that wrote it, or give up its contents with `kvd purge --dir {headers.parent}`"
        )
