"""The daemon's process: the files, sockets, threads and clock around `kvd.core`."""

from kvd.daemon.directory import purge
from kvd.daemon.startup import serve

__all__ = ["purge", "serve"]
