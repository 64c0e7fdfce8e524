"""Operators' requests, and their replies. They need no `Hello`: epoch and client are 0."""

import msgspec

from kvd.protocol.common import Count, Message, Name, SegmentInfo, TenantId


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
    below: dict[str, int] = msgspec.field(default_factory=dict)  # the objects in each lower tier that was erased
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
AdminReply = Status | Traffic | Namespaces | Tenants | Clients | Evicted | Verified
