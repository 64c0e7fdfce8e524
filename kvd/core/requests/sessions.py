"""What the daemon knows of an attached client, and how it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kvd import protocol
from kvd.core.catalog import as_keys
from kvd.protocol import KEY_BYTES, Error, GroupSpec, Hello, Message, ProtocolError
from shm.headers import GroupInfo

WHOLE_PREFIX = protocol.MAX_CHAIN_BLOCKS + 1
_KEPT_REPLIES = 2 * protocol.MAX_IN_FLIGHT


def refusal(code: Any, message: str) -> ProtocolError:
    return ProtocolError(Error(code, message))


def column(data: bytes, dtype: Any, count: int, name: str) -> np.ndarray:
    if len(data) != count * np.dtype(dtype).itemsize:
        raise refusal("malformed", f"{name} has {len(data)} bytes, which are not {count} of {np.dtype(dtype)}")
    return np.frombuffer(data, dtype)


def block_keys(data: bytes, limit: int = protocol.MAX_BATCH_OBJECTS) -> np.ndarray:
    if len(data) % KEY_BYTES:
        raise refusal("malformed", f"{len(data)} bytes are not whole keys of {KEY_BYTES}")
    if len(data) > limit * KEY_BYTES:
        raise refusal("limit", f"the request has {len(data) // KEY_BYTES} keys; the limit is {limit}")
    return as_keys(data)


class SessionGroup(NamedTuple):
    spec: GroupSpec
    info: GroupInfo
    id: int  # in the RAM catalog

    def object_keys(self, keys: np.ndarray) -> np.ndarray:
        return as_keys(self.info.tag * len(keys)) ^ keys

    @property
    def reach(self) -> int:
        """How many of the objects before a position are needed to resume there."""
        return {"paged": WHOLE_PREFIX, "window": self.spec.window_blocks, "state": 1, "optional": 0}[self.spec.kind]


def describe_groups(hello: Hello) -> list[GroupInfo]:
    specs = hello.groups
    if len({spec.name for spec in specs}) < len(specs):
        raise refusal("malformed", "two groups have the same name")
    if all(spec.kind == "optional" for spec in specs):
        raise refusal("malformed", "at least one group must not be optional")
    for spec in specs:
        if spec.object_bytes % (8 * spec.parts):
            raise refusal("malformed", f"group {spec.name!r}: each part must be a multiple of 8 bytes")
        if spec.kind == "window" and not spec.window_blocks:
            raise refusal("malformed", f"group {spec.name!r}: a window needs window_blocks")
    tags = [protocol.group_tag(hello.namespace, spec) for spec in specs]
    lead = next((tag for tag, spec in zip(tags, specs, strict=True) if spec.kind == "paged"), None)
    hybrid = any(spec.kind in ("state", "window") for spec in specs)
    return [
        GroupInfo(tag, hello.namespace, hello.model, s.name, s.kind, s.object_bytes, s.parts, lead or tag, hybrid)
        for tag, s in zip(tags, specs, strict=True)
    ]


class Lease(NamedTuple):
    rows: np.ndarray
    began_s: float


@dataclass(eq=False)
class Session:
    client: int
    hello: Hello
    groups: list[SessionGroup]
    arena: int | None
    heard_s: float
    last_request: int
    leases: dict[int, Lease] = field(default_factory=dict)
    reservations: dict[int, Any] = field(default_factory=dict)  # `Reservations` keeps these
    unanswered: set[int] = field(default_factory=set)  # a request that leaves this set has been given up
    replies: dict[int, Message] = field(default_factory=dict)

    def group(self, index: int) -> SessionGroup:
        if index >= len(self.groups):
            raise refusal("malformed", f"there is no group {index}; this client declared {len(self.groups)}")
        return self.groups[index]

    def remember(self, request: int, reply: Message) -> None:
        self.replies[request] = reply
        if len(self.replies) > _KEPT_REPLIES:
            del self.replies[next(iter(self.replies))]


class Call(NamedTuple):
    """A request that is owed a reply."""

    route: bytes  # the transport's name for the peer
    client: int
    request: int
    kind: str
    began_s: float
