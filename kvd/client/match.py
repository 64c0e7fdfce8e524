"""The answer to a lookup."""

import functools
import struct

import numpy as np

from kvd import protocol
from kvd.client.attachment import Session


class Match:
    """What kvd has of one chain. It holds a lease on what RAM has, so pass it to `Client.load` or release it."""

    positions: list[int]
    """The block counts at which all required groups can resume, ascending."""
    fork: int
    """The number of blocks in the longest paged match."""
    tiers: dict[str, bytes]
    """For each group, a byte for each block: the index into `TIER_NAMES` of the fastest tier that has it."""

    def __init__(self, chain: bytes, group_names: list[str]) -> None:
        self.positions = []
        self.fork = 0
        self.tiers = dict.fromkeys(group_names, bytes(len(chain) // protocol.KEY_BYTES))
        self._chain = chain
        self._lease: tuple[Session, int, list[protocol.Objects]] | None = None

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return np.frombuffer(self._chain, np.uint64).reshape(-1, 2)

    def release(self) -> None:
        """End the lease. This may be called any number of times."""
        lease, self._lease = self._lease, None
        if lease:
            session, request, _ = lease
            session.connection.release(request)

    def _fill(self, session: Session, request: int, found: protocol.Found) -> None:
        self._lease = (session, request, found.leased)
        if (
            len(found.leased) != len(self.tiers)
            or [len(tiers) for tiers in found.tiers] != [len(self._chain) // protocol.KEY_BYTES] * len(self.tiers)
            or len(found.positions) % 4
        ):
            self.release()
            return
        self.positions = list(struct.unpack(f"<{len(found.positions) // 4}i", found.positions))
        self.fork = found.fork
        self.tiers = dict(zip(self.tiers, found.tiers, strict=True))
