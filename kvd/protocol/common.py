"""The limits, the types of fields and the messages that engines and operators share."""

from typing import Annotated, Literal

import msgspec

KEY_BYTES = 16
MAX_REQUEST_BYTES = 4 << 20
MAX_CHAIN_BLOCKS = 1 << 17
MAX_BLOCK_TOKENS = 1 << 24
MAX_BATCH_OBJECTS = 4096
MAX_OBJECT_BYTES = 1 << 30
MAX_PARTS = 256
MAX_GROUPS = 16
MAX_IN_FLIGHT = 64  # unanswered requests of one client
MAX_OPEN = 4096  # leases and reservations that one client has not ended
MAX_RETAIN_S = 3600

NOWHERE, RAM, DISK, REMOTE = range(4)
TIER_NAMES = ("none", "ram", "disk", "remote")

Kind = Literal["paged", "window", "state", "optional"]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Text = Annotated[str, msgspec.Meta(max_length=1024)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
TenantId = Annotated[int, msgspec.Meta(ge=2, le=2**32 - 1)]
Block = Annotated[int, msgspec.Meta(ge=0, le=MAX_CHAIN_BLOCKS)]


class Message(msgspec.Struct, tag=True):
    """A body. Its `type` field holds the name of its class; unknown fields are ignored."""


class Ok(Message):
    pass


class Error(Message):
    """`stale_epoch` and `unknown_client` call for a new `Hello`. A refused request changed nothing."""

    code: Literal["malformed", "version", "stale_epoch", "unknown_client", "duplicate", "limit", "not_found", "failed"]
    message: str


class SegmentInfo(msgspec.Struct):
    """A file in the daemon's directory, all payload, to map shared. Its inode and size say if a mapping is current."""

    name: str
    size_bytes: int
    node: int
