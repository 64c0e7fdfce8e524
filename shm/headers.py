"""What every tier records about an object."""

from typing import Annotated, Any, Literal

import msgspec

PAGE_BYTES = 4096
"""Extents begin at a page and own their last page whole, so that direct I/O can use them as they are."""

_TIME_SHIFT = 31

Key = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


class GroupInfo(msgspec.Struct, frozen=True, array_like=True):
    """What the objects of one cache group have in common."""

    tag: Key  # names the group; an object's key is its block's key XOR this
    namespace: str
    model: str
    name: str
    kind: Literal["paged", "window", "state", "optional"]
    object_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
    parts: Annotated[int, msgspec.Meta(ge=1, le=256)]
    lead: Key  # the tag of the model's first paged group, whose chain the others hang on; else this group's own
    hybrid: bool  # the model has state or window groups, without which its blocks cannot be resumed from

    @property
    def resumes(self) -> bool:
        """Whether its objects are resume points, which only some positions have."""
        return self.kind in ("state", "window")

    @property
    def pages(self) -> int:
        return -(-self.object_bytes // PAGE_BYTES)


class Header(msgspec.Struct, frozen=True, array_like=True):
    """One object, complete in itself. `msgspec.msgpack` packs it, and checks the ranges when it unpacks."""

    group: GroupInfo
    key: Key  # the object's key, which the checksums bind
    parent: Key  # the key of the same group's object one block earlier
    generation: Annotated[int, msgspec.Meta(ge=0)]
    block: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
    priority: Annotated[int, msgspec.Meta(ge=0, le=1)]
    checksums: bytes  # uint64 [group.parts]
    algorithm: int = 1  # `shm.checksum.ALGORITHM`
    tenant: Annotated[int, msgspec.Meta(ge=0)] = 0  # a label of `kvd.tenants`


def new_generations(now_s: int, random_words: Any) -> Any:
    """A generation is the Unix time of the reservation, above 30 random bits and a 0.

    So an object's age follows it through every tier, and its checksums bind it.
    """
    return random_words & (1 << _TIME_SHIFT) - 2 | now_s << _TIME_SHIFT


def stored_at_s(generations: Any) -> Any:
    """The Unix time in one generation or in an array of them. An odd one is all random, and gives 0."""
    return (generations >> _TIME_SHIFT) * (1 - (generations & 1))
