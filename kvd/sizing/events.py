"""What engines have asked of the daemon, as `ReadTraffic` gives it. Keys are object keys, and there is no text."""

from typing import Literal

import msgspec

from kvd import protocol
from kvd.admin import Admin


class Model(msgspec.Struct, frozen=True, array_like=True):
    """All of an engine's groups, reduced to one chain of blocks and one kind of snapshot."""

    namespace: str
    tag: bytes  # of the group that the chain's keys belong to
    block_tokens: int
    block_bytes: int
    snapshot_bytes: int  # 0 if any block can be resumed from


class Asked(msgspec.Struct, tag=0, array_like=True):
    """A request's lookup."""

    time_s: float
    model: Model
    chain: bytes
    hit_blocks: int
    fork_blocks: int
    engine_blocks: int  # the hit that the engine would have had alone


class Noted(msgspec.Struct, tag=1, array_like=True):
    """Objects that an engine has offered, touched or given up. The keys are block keys, without `Model.tag`."""

    time_s: float
    model: Model
    verb: Literal["offered", "touched", "superseded"]
    kind: protocol.Kind
    keys: bytes
    parents: bytes = b""
    priorities: bytes = b""


Event = Asked | Noted
_decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)


class Reader:
    """Follows a daemon's traffic from `cursor`, or with None from now on."""

    def __init__(self, cursor: int | None) -> None:
        self._cursor = cursor
        self.lost = 0
        """The events that the daemon had dropped before they were read."""

    def read(self, admin: Admin) -> list[Event]:
        """The next few events, if there are any."""
        reply = admin.ask(protocol.ReadTraffic(self._cursor), protocol.Traffic)
        self._cursor, self.lost = reply.cursor, self.lost + reply.lost
        return list(map(_decoder.decode, reply.events))


def split_keys(keys: bytes) -> list[bytes]:
    return [keys[start : start + protocol.KEY_BYTES] for start in range(0, len(keys), protocol.KEY_BYTES)]
