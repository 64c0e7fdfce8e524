"""What the daemon knows of an attached client, and how it answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvd import protocol
from kvd.core.catalog import as_keys
from kvd.protocol import KEY_BYTES, Error, GroupSpec, Hello, Message, ProtocolError
from kvd.resuming import ResumeRule
from shm.headers import GroupInfo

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


def _with_size(spec: GroupSpec, namespace: str, sessions: Iterable["Session"]) -> GroupSpec:
    if spec.object_bytes:
        return spec
    others = (group.spec for other in sessions if other.hello.namespace == namespace for group in other.groups)
    for other in others:
        if (other.name, other.kind) == (spec.name, spec.kind):
            return msgspec.structs.replace(spec, object_bytes=other.object_bytes, parts=other.parts)
    raise refusal("not_found", f"no worker with the group {spec.name!r} is attached yet")


def describe_groups(
    hello: Hello, sessions: Sequence["Session"] = ()
) -> tuple[list[GroupSpec], list[GroupInfo], ResumeRule]:
    """Checks a client's groups. Those without a size get it from the last of the `sessions` that has one."""
    specs = [_with_size(spec, hello.namespace, reversed(sessions)) for spec in hello.groups]
    if len({spec.name for spec in specs}) < len(specs):
        raise refusal("malformed", "two groups have the same name")
    if all(spec.kind == "optional" for spec in specs):
        raise refusal("malformed", "at least one group must not be optional")
    for spec in specs:
        if spec.object_bytes % (8 * spec.parts):
            raise refusal("malformed", f"group {spec.name!r}: each part must be a multiple of 8 bytes")
        if spec.kind == "window" and not spec.window_blocks:
            raise refusal("malformed", f"group {spec.name!r}: a window needs window_blocks")
    try:
        rule = ResumeRule(specs)
    except ValueError as error:
        raise refusal("malformed", str(error)) from None
    return specs, [_describe(hello, spec, specs) for spec in specs], rule


def _describe(hello: Hello, spec: GroupSpec, specs: list[GroupSpec]) -> GroupInfo:
    # A group hangs on the first paged group only if that has a block, and so a key, wherever its own end.
    first = next((other for other in specs if other.kind == "paged"), None)
    family = [other for other in specs if first and other.block_tokens % first.block_tokens == 0]
    lead, family = (first, family) if first and spec in family else (spec, [spec])
    hybrid = any(other.kind in ("state", "window") for other in family)
    tag, lead_tag = (protocol.group_tag(hello.namespace, one) for one in (spec, lead))
    names = hello.namespace, hello.model, spec.name, spec.kind
    return GroupInfo(tag, *names, spec.object_bytes, spec.parts, lead_tag, hybrid)


class Lease(NamedTuple):
    rows: np.ndarray
    began_s: float


@dataclass(eq=False)
class Session:
    client: int
    route: bytes
    hello: Hello
    groups: list[SessionGroup]
    rule: ResumeRule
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
