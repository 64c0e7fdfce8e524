"""Which clients live, according to their lock files."""

import contextlib
import time
from pathlib import Path

from kvd.daemon.directory import CLIENT_LOCK_NAME, CLIENTS
from kvd.protocol import client_lock_path
from shm.locks import LockProbe

_LITTER_S = 10.0  # a younger file's owner may be just about to lock it


class Liveness:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._probes: dict[int, tuple[Path, LockProbe]] = {}

    def watch(self, team: int, client: int) -> bool:
        """False if nobody holds the client's file."""
        path = client_lock_path(self._directory, team, client)
        try:
            probe = LockProbe(path)
        except OSError:
            return False
        if not probe.held:
            probe.close()
            return False
        if client in self._probes:
            self._probes[client][1].close()
        self._probes[client] = path, probe
        return True

    def adopt(self) -> dict[int, int]:
        """Watch the live clients that have not said Hello, and remove dead ones' files. Returns each one's team."""
        teams = {}
        with contextlib.suppress(OSError):
            for path in list((self._directory / CLIENTS).iterdir()):
                match = CLIENT_LOCK_NAME.fullmatch(path.name)
                if match and (client := int(match[2], 16)) not in self._probes:
                    if self.watch(int(match[1], 16), client):
                        teams[client] = int(match[1], 16)
                        continue
                    with contextlib.suppress(OSError):
                        if time.time() - path.lstat().st_mtime > _LITTER_S:
                            path.unlink()
        return teams

    def departed(self) -> list[int]:
        """The clients that have closed or died since the last call."""
        gone = [client for client, (_, probe) in self._probes.items() if not probe.held]
        for client in gone:
            path, probe = self._probes.pop(client)
            probe.close()
            with contextlib.suppress(OSError):
                path.unlink()
        return gone
