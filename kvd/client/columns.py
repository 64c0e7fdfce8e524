"""The two ways to name the objects of a copy: a column for each field, or an item for each object."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from kvd.protocol import KEY_BYTES


class Columns(NamedTuple):
    """Objects of one group, a row for each. A load needs only the first three fields."""

    group: str
    keys: bytes
    """Concatenated."""
    slots: ArrayLike
    """A slot for each object, or a row of the group's `slots_per_object`. A load leaves out a slot of -1."""
    blocks: ArrayLike = ()
    """Each object's position in its chain."""
    parents: bytes = b""
    """The key of the block before each, or the chain's root for block 0."""
    priorities: ArrayLike = 0
    """For all objects or for each: 1 marks a resume point that should outlive others."""


class Item(NamedTuple):
    """One row of `Columns`, for a store."""

    group: str
    block: int
    key: bytes
    parent: bytes
    slot: int
    priority: int = 0


def as_columns(items: Sequence[Item]) -> list[Columns]:
    by_group = defaultdict(list)
    for item in items:
        by_group[item.group].append(item)
    columns = []
    for name, members in by_group.items():
        # `zip` would make so many objects that the garbage collector runs.
        fields: list[Any] = list(itertools.chain.from_iterable(members))
        blocks, keys, parents, slots, priorities = (fields[number :: len(Item._fields)] for number in range(1, 6))
        if set(map(len, keys + parents)) != {KEY_BYTES}:
            raise ValueError(f"an item's key and parent must have {KEY_BYTES} bytes each")
        columns.append(Columns(name, b"".join(keys), slots, blocks, b"".join(parents), priorities))
    return columns
