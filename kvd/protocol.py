"""The messages between the kvd daemon and its clients. docs/protocol.md is the specification.

A client connects a DEALER socket to `endpoint(directory)`. Every message is one frame: a fixed `Envelope`, then a
MessagePack body. Every request gets one reply, which repeats its id. `Lookup`, `Fetch`, `Reserve`, `Flush` and `Verify`
may be answered after later requests.

Batches are columns: packed little-endian arrays in `bytes`, whose type and shape stand beside each field. This module
does not import numpy, so that the command line starts quickly.
"""

import hashlib
import os
import struct
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from kvd.scope import Scope

VERSION = 1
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

_EMPTY = memoryview(b"")


def socket_path(directory: str | os.PathLike[str]) -> Path:
    return Path(directory).absolute() / "kvd.sock"


def endpoint(directory: str | os.PathLike[str]) -> str:
    return f"ipc://{socket_path(directory)}"


def client_lock_path(directory: str | os.PathLike[str], team: int, client: int) -> Path:
    """The file that a client holds with `shm.locks.FileLock` from before its `Hello` until its last copy is done."""
    return Path(directory) / "clients" / f"{team:016x}-{client:016x}"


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


class Message(msgspec.Struct, tag=True):
    """A body. Its `type` field holds the name of its class; unknown fields are ignored."""


class Ok(Message):
    pass


class Error(Message):
    """`stale_epoch` and `unknown_client` call for a new `Hello`. A refused request changed nothing."""

    code: Literal["malformed", "version", "stale_epoch", "unknown_client", "duplicate", "limit", "not_found", "failed"]
    message: str


# Engines' requests. A `group` is an index into `Hello.groups`; keys are block keys.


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


class SegmentInfo(msgspec.Struct):
    """A file in the daemon's directory, all payload, to map shared. Its inode and size say if a mapping is current."""

    name: str
    size_bytes: int
    node: int


class TierSpeed(msgspec.Struct, frozen=True):
    """How a tier below RAM has lately served the reads of all clients."""

    tier: int
    bytes_per_s: float = 0.0  # at the objects' size in RAM; 0 until one has been read
    latency_s: float = 0.0  # of asking it what it has
    backlog_bytes: int = 0  # of the reads under way
    age_s: float | None = None  # since it last delivered an object


class Welcome(Message):
    """The reply's envelope has the epoch to use from now on."""

    segments: list[SegmentInfo]
    window_bytes: int  # ask `Fetch` for about this much at a time (at least one object), with two or three in flight
    object_bytes: list[int] = []  # for each group
    speeds: list[TierSpeed] = []  # for each tier below RAM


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
    held: list[list[tuple[Block, Block]]] = []  # for each group, the [start, stop) ranges that the engine has itself
    chains: list[bytes | Count] = []
    loose: list[bytes | Count] = []  # keys outside the chain, which have no part in the positions and are not counted
    lease: bool = True
    count: bool = True  # whether this is a request's one lookup for the counters and for eviction
    remote: bool = True  # whether to ask the remote tier, and so to wait for it


class Found(Message):
    positions: bytes  # int32, ascending: where all required groups can resume, as `kvd.resuming` counts
    fork: int  # the position of the longest paged match
    tiers: list[bytes]  # for each group, uint8 [blocks + loose keys]: the fastest tier that has the object, held or not
    leased: list[Objects]  # for each group: all that is in RAM, is not held, and is loose or serves a position
    speeds: list[TierSpeed] = []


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
    speeds: list[TierSpeed] = []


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


# Operators' requests need no `Hello`: epoch and client are 0.


class GetStatus(Message):
    """Answered by `Status`."""


class TierStatus(msgspec.Struct):
    tier: str  # one of TIER_NAMES
    location: str
    capacity_bytes: int  # 0 where it is not known
    used_bytes: int
    objects: int
    healthy: bool = True


class WhatIf(msgspec.Struct):
    """What one tier alone would have hit, beside the engines' own caches, at `scale` times its size."""

    tier: str
    scale: float
    capacity_bytes: int
    hit_tokens: int = 0


class Estimate(msgspec.Struct):
    """Sums over the lookups that the estimator has studied."""

    what_ifs: list[WhatIf]
    lookup_tokens: int = 0
    saved_prefill_s: float = 0.0
    lost_events: int = 0  # requests that came too fast for it


class Status(Message):
    version: str
    pid: int
    uptime_s: float
    tiers: list[TierStatus]  # RAM first
    segments: list[SegmentInfo]
    payload_bytes: int  # of committed objects in RAM
    locked_bytes: int
    huge_pages: str  # "hugetlbfs", "transparent" or "off"
    clients: int
    leases: int
    leased_objects: int
    reserved_objects: int
    counters: dict[str, int]  # since this daemon started; docs/protocol.md lists them
    estimate: Estimate | None = None


class ReadTraffic(Message):
    """Read engines' last requests, from the cursor of an earlier reply or from now on. Answered by `Traffic`."""

    cursor: Count | None = None


class Traffic(Message):
    cursor: int
    lost: int  # events that were dropped before they were read
    events: list[bytes]  # MessagePack, as `kvd.sizing.events` declares


class ListNamespaces(Message):
    """Answered by `Namespaces`."""


class NamespaceInfo(msgspec.Struct):
    name: str
    model: str
    objects: int
    used_bytes: int
    quota_bytes: int | None
    pinned: bool
    lookup_blocks: int
    hit_blocks: int
    disk_objects: int = 0
    disk_bytes: int = 0  # at their size in RAM
    problem: str = ""  # why its stores are refused


class Namespaces(Message):
    namespaces: list[NamespaceInfo]


class ListTenants(Message):
    """Answered by `Tenants`."""

    tenant: TenantId | None = None  # only this one


class TenantInfo(msgspec.Struct):
    id: int  # or `kvd.tenants.UNLABELLED` or `NO_TENANT`
    objects: int
    used_bytes: int
    disk_objects: int
    disk_bytes: int
    quota_bytes: int | None


class Tenants(Message):
    tenants: list[TenantInfo]  # the largest
    total: int


class ListClients(Message):
    """Answered by `Clients`."""


class ClientInfo(msgspec.Struct):
    id: str
    team: str
    pid: int
    namespace: str
    model: str
    node: int
    idle_s: float
    leases: int
    leased_objects: int
    reserved_objects: int


class Clients(Message):
    clients: list[ClientInfo]


class Evict(Message):
    """Erase a namespace's objects (all objects for None), pinned or not.

    Answered by `Evicted` once nothing of them can be read or can come back, or else by `failed`.
    """

    namespace: Name | None = None
    ram_only: bool = False  # only free their RAM; nothing is wiped, and no engine is told
    remote: bool = False  # from the remote tier too


class EvictTenant(Message):
    """`Evict` for a tenant's objects and the unlabelled ones, in every tier.

    It is a message of its own, since an older daemon would ignore a new field and evict everything.
    """

    tenant: TenantId
    namespace: Name | None = None


class Evicted(Message):
    objects: int  # in RAM
    size_bytes: int
    below: dict[str, int] = {}  # the objects in each lower tier that was erased
    unlabelled: int = 0  # how many of all those had no known tenant
    engines: int = 0  # that have dropped their own copies
    other_engines: int = 0  # that are attached and cannot


class Pin(Message):
    """Keep a namespace's objects from being evicted from RAM, or stop doing so. Answered by `Ok`."""

    namespace: Name
    pinned: bool = True


class SetQuota(Message):
    """Limit a namespace's RAM (None lifts the limit), evicting down to it. Answered by `Ok`."""

    namespace: Name
    quota_bytes: Count | None


class SetTenantQuota(Message):
    """`SetQuota` for a tenant, over all namespaces."""

    tenant: TenantId
    quota_bytes: Count | None


class Flush(Message):
    """Answered by `Ok` once all that was committed before it has been written behind, or by `failed`."""


class Verify(Message):
    """Check the next few objects and drop the bad ones. Answered by `Verified`; repeat with its cursor."""

    cursor: Count = 0


class Verified(Message):
    cursor: int | None  # None at the end
    checked: int  # objects in this step
    bad: int
    total: int  # objects in the whole scrub, for a progress bar


EngineRequest = (
    Hello | Ping | Lookup | Fetch | Release | Reserve | Commit | Invalid | Supersede | Touch | Watch | Forgotten
)
AdminRequest = (
    GetStatus
    | ReadTraffic
    | ListNamespaces
    | ListTenants
    | ListClients
    | Evict
    | EvictTenant
    | Pin
    | SetQuota
    | SetTenantQuota
    | Flush
    | Verify
)
Request = EngineRequest | AdminRequest
Reply = (
    Ok
    | Error
    | Welcome
    | Found
    | Fetched
    | Reserved
    | Committed
    | Changed
    | Status
    | Traffic
    | Namespaces
    | Tenants
    | Clients
    | Evicted
    | Verified
    | Forget
)


class Envelope(NamedTuple):
    """Ids of one client rise. A repeated id gets the first reply again, or `duplicate`, and never acts twice."""

    epoch: int  # random for each run of the daemon; a reply always carries the present one
    client: int  # random, below 2**63
    request: int


class ProtocolError(Exception):
    """The peer sent something that cannot be served."""

    def __init__(self, error: Error, envelope: Envelope | None = None) -> None:
        super().__init__(error.message)
        self.error = error
        self.envelope = envelope or Envelope(0, 0, 0)


_MAGIC = b"kvd\0"
_HEAD = struct.Struct("<4sIQQQ")
_encoder = msgspec.msgpack.Encoder()
_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_replies: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def encode(envelope: Envelope, body: Message) -> bytes:
    return _HEAD.pack(_MAGIC, VERSION, *envelope) + msgspec.msgpack.encode(body)


def encode_into(frame: bytearray, envelope: Envelope, body: Message) -> None:
    """`encode`, into memory that is used again and again."""
    frame[: _HEAD.size] = _HEAD.pack(_MAGIC, VERSION, *envelope)
    _encoder.encode_into(body, frame, _HEAD.size)


def decode_request(frame: bytes | memoryview) -> tuple[Envelope, Request]:
    envelope = _open(frame)
    if len(frame) > MAX_REQUEST_BYTES:
        message = f"the request has {len(frame)} bytes; the limit is {MAX_REQUEST_BYTES}"
        raise ProtocolError(Error("limit", message), envelope)
    try:
        return envelope, _requests.decode(memoryview(frame)[_HEAD.size :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(Error("malformed", str(error)[:200]), envelope) from None


def decode_reply(frame: bytes | memoryview) -> tuple[Envelope, Reply]:
    envelope = _open(frame)
    try:
        return envelope, _replies.decode(memoryview(frame)[_HEAD.size :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(Error("malformed", str(error)[:200]), envelope) from None


def _open(frame: bytes | memoryview) -> Envelope:
    if len(frame) < _HEAD.size or frame[:4] != _MAGIC:
        raise ProtocolError(Error("malformed", "the frame does not begin with kvd's envelope"))
    _, version, *fields = _HEAD.unpack_from(frame)
    envelope = Envelope(*fields)
    if version != VERSION:
        message = f"protocol version {version} met version {VERSION}; run the same release of kvd on both sides"
        raise ProtocolError(Error("version", message), envelope)
    return envelope
