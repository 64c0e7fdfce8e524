"""Engines' requests, and their replies. A `group` is an index into `Hello.groups`; keys are block keys."""

import hashlib
from typing import Annotated

import msgspec

from kvd.protocol.common import (
    KEY_BYTES,
    MAX_BLOCK_TOKENS,
    MAX_GROUPS,
    MAX_OBJECT_BYTES,
    MAX_OPEN,
    MAX_PARTS,
    MAX_RETAIN_S,
    Block,
    Count,
    Kind,
    Message,
    Name,
    SegmentInfo,
    Text,
)
from kvd.scope import Scope

_EMPTY = memoryview(b"")


class GroupSpec(msgspec.Struct, frozen=True):
    """A kind of object. Each is `parts` equal parts, back to back, and each part has its own checksum."""

    name: Name
    kind: Kind
    object_bytes: Annotated[int, msgspec.Meta(ge=0, le=MAX_OBJECT_BYTES)]  # 0 for a size that workers have declared
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_PARTS)] = 1
    window_blocks: Block = 0
    block_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_TOKENS)] = 64


def group_tag(namespace: str, group: GroupSpec) -> bytes:
    """An object's key, which its checksums bind, is its block's key XOR this tag."""
    fields = (
        f"{len(namespace)}:{namespace}{len(group.name)}:{group.name}{group.kind}:{group.object_bytes}:{group.parts}"
    )
    return hashlib.blake2b(fields.encode(), digest_size=KEY_BYTES).digest()


class Hello(Message):
    """Attach, with any epoch. Answered by `Welcome`.

    It also declares that none of this client's copies is still running: whatever the client had leased or reserved,
    from this daemon or an earlier one, ends here.

    A group without `object_bytes` takes its size and parts from the group of that name of an attached client in the
    namespace. While there is none, the answer is `not_found`.
    """

    namespace: Name
    groups: Annotated[list[GroupSpec], msgspec.Meta(min_length=1, max_length=MAX_GROUPS)]
    team: Count  # random, shared by the ranks of one engine
    model: Text = ""
    node: Annotated[int, msgspec.Meta(ge=-1, le=4095)] = -1  # the NUMA node that stores should go to
    pid: Count = 0  # only shown to operators
    notices: bool = False  # the client takes `Forget`, and answers it
    forgets: bool = False  # and its engine then drops its own copies


class TierSpeed(msgspec.Struct, frozen=True):
    """How a tier below RAM has lately served the reads of all clients."""

    tier: int
    bytes_per_s: float = 0.0  # at the objects' size in RAM; 0 until one has been read
    latency_s: float = 0.0  # of asking it what it has
    backlog_bytes: int = 0  # what the reads under way still lack
    age_s: float | None = None  # since it last delivered an object


class Welcome(Message):
    """The reply's envelope has the epoch to use from now on."""

    segments: list[SegmentInfo]
    window_bytes: int  # ask `Fetch` for about this much at a time (at least one object), with two or three in flight
    object_bytes: list[int] = msgspec.field(default_factory=list)  # for each group
    speeds: list[TierSpeed] = msgspec.field(default_factory=list)  # for each tier below RAM


class Ping(Message):
    """Answered by `Ok`, or by the error that says that the daemon has restarted."""


class Objects(msgspec.Struct):
    """Where n objects of one group lie. The lengths of an object's extents add up to the group's `object_bytes`.

    These columns are the large ones, so they are views of bytes: of the daemon's arrays, or of the frame that came.
    """

    indices: memoryview = _EMPTY  # int32 [n], ascending: positions in the request's chain or keys
    generations: memoryview = _EMPTY  # uint64 [n]
    checksums: memoryview = _EMPTY  # uint64 [n, parts]; empty in `Reserved`
    extent_counts: memoryview = _EMPTY  # int32 [n]
    extents: memoryview = _EMPTY  # int64 [sum of the counts, 3]: segment, offset (a multiple of 4096) and length


class Lookup(Message):
    """Find where a prompt can resume, and lease what RAM has of it. Answered by `Found`.

    `chains` and `loose` have an entry for each group or are empty. An entry is keys, or the number of an earlier group
    whose entry it repeats.

    The lease is named by this request's id; end it with `Release`. A lease that is kept for long may expire, which
    validation then shows.
    """

    chain: bytes = b""  # [blocks, 16], for every group, where `chains` is empty
    held: list[list[tuple[Block, Block]]] = msgspec.field(default_factory=list)
    """For each group, the [start, stop) ranges that the engine has itself."""
    chains: list[bytes | Count] = msgspec.field(default_factory=list)
    loose: list[bytes | Count] = msgspec.field(default_factory=list)
    """Keys outside the chain, which have no part in the positions and are not counted."""
    lease: bool = True
    count: bool = True  # whether this is a request's one lookup for the counters and for eviction
    remote: bool = True  # whether to ask the remote tier, and so to wait for it


class Found(Message):
    positions: bytes  # int32, ascending: where all required groups can resume, as `kvd.resuming` counts
    fork: int  # the position of the longest paged match
    tiers: list[bytes]  # for each group, uint8 [blocks + loose keys]: the fastest tier that has the object, held or not
    leased: list[Objects]  # for each group: all that is in RAM, is not held, and is loose or serves a position
    speeds: list[TierSpeed] = msgspec.field(default_factory=list)


class Fetch(Message):
    """Bring one window of objects into RAM from any tier, and lease it under this request's id. Answered by `Fetched`.

    The daemon waits a bounded time for room and for its tiers, so release what has been copied (the lookup's lease
    first of all). Releasing an unanswered fetch cancels it: it is then answered with no objects.
    """

    group: Count
    keys: bytes  # [n, 16]
    partial: bool = False  # answer with what there is room for, rather than wait for more room


class Fetched(Message):
    leased: Objects  # what is neither here nor postponed could not be had
    postponed: bytes = b""  # int32: the indices to ask for again, once this lease is released
    speeds: list[TierSpeed] = msgspec.field(default_factory=list)


class Release(Message):
    """End leases and reservations, by the ids of the requests that began them; unknown ids are ignored.

    No copy into a released reservation may still be running. Release a `Reserve` whose reply never came, too.
    """

    requests: Annotated[list[Count], msgspec.Meta(max_length=MAX_OPEN)]


class Reserve(Message):
    """Get room for new objects, side by side where possible. Answered by `Reserved`.

    Unless that lists no objects, end it with `Commit` or `Release`. Clients of one team that reserve the same key get
    the same extents and generation.
    """

    group: Count
    keys: bytes  # [n, 16]
    parents: bytes  # [n, 16]: the key of the block before, or the chain's root
    blocks: bytes  # int32 [n]: position in the chain
    priorities: bytes  # uint8 [n]: 1 for a resume point that should outlive others, or 0
    tenant: Annotated[int, msgspec.Meta(ge=0)] = 0  # a label from `kvd.tenants`
    urgent: bool = False  # evict what has not reached the disk yet, rather than wait for it


class Reserved(Message):
    objects: Objects  # leaves out those that RAM has already, and the last `refused` of the rest
    refused: int = 0  # objects for which there is no room
    refused_indices: bytes = b""  # int32, ascending: their positions in the request
    reason: str = ""  # for the log, if later stores will be refused as well until an operator acts


class Commit(Message):
    """Give the checksums of this client's parts, for all n objects of a reservation, and end it.

    Answered by `Committed`. An object is visible once all its parts are in; the first whole one under a key wins.
    """

    reservation: Count  # the id of the `Reserve`
    first_part: Count
    checksums: bytes  # uint64 [n, this client's parts]


class Committed(Message):
    visible: int  # objects that this commit completed and published


class Invalid(Message):
    """Report objects that failed validation. Those generations are dropped from RAM; keys can be stored again."""

    group: Count
    keys: bytes  # [n, 16]
    generations: bytes  # uint64 [n]


class Supersede(Message):
    """Newer snapshots of the same chat exist, so these may be evicted early."""

    group: Count
    keys: bytes  # [n, 16]


class Watch(Message):
    """Ask what has entered and left RAM and the disk, of this client's groups. Answered at once by `Changed`.

    Pass on both fields of the last answer. Without `since`, or with one that is too old, a listing begins.
    """

    since: Count | None = None
    listing: Count | None = None


class Change(msgspec.Struct):
    group: int
    tier: int
    present: bool
    keys: bytes  # [n, 16]


class Changed(Message):
    changes: list[Change]  # in the order of time; a listing names what is present
    since: int
    listing: int | None  # where the listing goes on
    is_reset: bool  # a listing begins, so what the client knew is void
    is_current: bool  # neither changes nor a listing wait to be asked for


class Touch(Message):
    """Count these objects as used, without a lookup. Answered by `Ok`.

    With `retain_s`, RAM evicts them and the blocks that they need last of all for that long.
    0 ends that, and counts as no use.
    """

    group: Count
    keys: bytes  # [n, 16]
    retain_s: Annotated[float, msgspec.Meta(ge=0, le=MAX_RETAIN_S)] | None = None


class Forget(Message):
    """The daemon's notice, under request id 0, that a scope is being erased. It is repeated until `Forgotten` comes."""

    notice: int  # rises, within one run of the daemon
    scope: Scope


class Forgotten(Message):
    """The engine has dropped its copies, and all stores that could hold any have ended. Answered by `Ok`."""

    notice: Count


EngineRequest = (
    Hello | Ping | Lookup | Fetch | Release | Reserve | Commit | Invalid | Supersede | Touch | Watch | Forgotten
)
EngineReply = Welcome | Found | Fetched | Reserved | Committed | Changed | Forget
