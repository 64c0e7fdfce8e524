"""The answer to a lookup."""

import struct

import numpy as np

from kvd import protocol
from kvd.client.link.attachment import Session
from kvd.protocol import KEY_BYTES


class Match:
    """What kvd has of one prompt. A `Client`'s match holds a lease on what RAM has, so load it or release it."""

    positions: list[int]
    """Where all required groups can resume, ascending. With one block size, these are block counts."""
    fork: int
    """The position of the longest paged match."""
    tiers: dict[str, bytes]
    """For each group, a byte for each block: the index into `TIER_NAMES` of the fastest tier that has it."""
    loose: dict[str, bytes]
    """The same for each loose key."""

    def __init__(self, names: list[str], chains: list[bytes], loose: list[bytes], position_tokens: int) -> None:
        self.positions = []
        self.fork = 0
        self.tiers = {name: bytes(len(keys) // KEY_BYTES) for name, keys in zip(names, chains, strict=True)}
        self.loose = {name: bytes(len(keys) // KEY_BYTES) for name, keys in zip(names, loose, strict=True)}
        self._chains, self._loose_keys = chains, loose
        self._position_tokens = position_tokens
        self._lease: tuple[Session, int, list[protocol.Objects]] | None = None

    @property
    def tokens(self) -> int:
        """The length of the longest hit."""
        return max(self.positions, default=0) * self._position_tokens

    def release(self) -> None:
        """End the lease. This may be called any number of times."""
        lease, self._lease = self._lease, None
        if lease:
            session, request, _ = lease
            session.connection.release(request)

    def _keys(self, group: int) -> np.ndarray:
        """A group's keys as the daemon numbers them: the chain's, then the loose ones."""
        return np.frombuffer(self._chains[group] + self._loose_keys[group], np.uint64).reshape(-1, 2)

    def _fill(self, session: Session, request: int, found: protocol.Found) -> None:
        if any(objects.indices for objects in found.leased):
            self._lease = (session, request, found.leased)
        counts = [len(self.tiers[name]) + len(self.loose[name]) for name in self.tiers]
        if len(found.leased) != len(counts) or list(map(len, found.tiers)) != counts or len(found.positions) % 4:
            self.release()
            return
        self.positions = list(struct.unpack(f"<{len(found.positions) // 4}i", found.positions))
        self.fork = found.fork
        for (name, blocks), tiers in zip(list(self.tiers.items()), found.tiers, strict=True):
            self.tiers[name], self.loose[name] = tiers[: len(blocks)], tiers[len(blocks) :]
