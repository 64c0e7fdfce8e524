"""What the core asks of a tier below RAM.

A tier keeps its own index, space and eviction. Its methods are called on the control thread, and neither block nor
raise. Work that takes time is named by a ticket, and ends with exactly one final event from `poll`.
Keys are object keys; an array of them is uint64 [n, 2].
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from kvd.core.catalog import Catalog
from kvd.protocol import TierStatus
from kvd.scope import Scope
from shm.headers import GroupInfo, Header


class Located(NamedTuple):
    ticket: int
    present: np.ndarray  # bool [n]


class Read(NamedTuple):
    """The buffers are the core's again."""

    ticket: int
    header: Header | None  # None is a miss; the tier has dropped and counted a bad copy


class Progressed(NamedTuple):
    """So many more bytes of a large object have arrived. Its `Read` follows."""

    ticket: int
    size_bytes: int


class Stalled(NamedTuple):
    """A read is overdue, so nobody should wait for it. The buffers stay the tier's until its `Read` follows."""

    ticket: int


class Written(NamedTuple):
    ticket: int
    outcome: Literal["stored", "failed", "corrupt"]  # corrupt: the copy in RAM does not match its checksums


class Synced(NamedTuple):
    ticket: int
    ok: bool


class Erased(NamedTuple):
    ticket: int
    objects: int
    unlabelled: int  # of those
    problem: str = ""  # why some of their bytes may still be there


class Scrubbed(NamedTuple):
    ticket: int
    cursor: int | None  # where to go on, below 2**48; None at the end
    checked: int
    bad: int


class Lost(NamedTuple):
    """The tier has lost objects, which RAM may be able to give it again. This event has no ticket."""


class Gauged(NamedTuple):
    """The tier has timed some reads of its own. This event has no ticket."""

    bytes_per_s: float


Event = Located | Read | Progressed | Stalled | Written | Synced | Erased | Scrubbed | Lost | Gauged


class Tier(Protocol):
    code: int  # `kvd.protocol.DISK` or `REMOTE`
    catalog: Catalog | None  # what it holds, if it knows that; only for reading

    def find(self, ticket: int, keys: np.ndarray) -> np.ndarray | None:
        """Which keys the tier has, as bool [n]; or None, and `Located` within a bounded time."""

    def use(self, keys: np.ndarray, resume_point: bool) -> None:
        """A lookup wanted these keys of one group, in chain order, wherever they lay. For `Eviction.use`."""

    def supersede(self, keys: np.ndarray) -> None: ...

    def read(self, ticket: int, group: GroupInfo, key: bytes, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, which are whole pages, with the object. Also asked without a `find` before it."""

    def can_write(self) -> bool: ...

    def write(self, ticket: int, header: Header, buffers: Sequence[memoryview]) -> None:
        """Verify and keep the object, unless the tier has it. The buffers are whole pages."""

    def drop(self, key: bytes, generation: int) -> None:
        """A client found this generation bad."""

    def erase(self, ticket: int, scope: Scope) -> None:
        """Drop these objects, also those on their way in, so that no byte of them can be read even after a crash.

        `Erased` follows. Until then the core writes nothing in the scope.
        """

    def saved_groups(self) -> list[bytes]:
        """The copies of what `save_groups` was last given, as they were found at the start."""

    def save_groups(self, data: bytes) -> None:
        """Keep the core's list of groups and rules through a reboot, if this tier is the machine's own."""

    def pin(self, namespace: str, pinned: bool) -> None: ...

    def sync(self, ticket: int) -> None:
        """Make what has been written durable; `Synced` follows."""

    def scrub(self, ticket: int, cursor: int) -> None:
        """Check about 256 MiB from `cursor` (0 at first) on, and drop what is bad; `Scrubbed` follows."""

    def poll(self, now_s: float) -> list[Event]:
        """Called after the tier's `wake`, after any call above, and at least ten times a second."""

    def status(self) -> list[TierStatus]: ...

    def counters(self) -> dict[str, int]:
        """Named like `disk_read_bytes`; each becomes the metric `kvd_NAME_total`."""

    def close(self) -> None: ...
