"""What the scheduler tells every rank, and what comes back. Groups are numbered in the model's order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from inferd.engine.messages import ImageSpan, Logprobs, Sampling
from kvd.client import TierSpeed


class Join(msgspec.Struct, kw_only=True):
    """Gives a row of the device's tables to a sequence."""

    row: int
    sampling: Sampling
    seed: int
    prompt: list[int]
    output: list[int]
    banned_tokens: list[int]
    banned_before: int
    draft_page: int
    """The MTP page with the hidden state that precedes the first computed token, or 0."""
    lag: int = 0
    """`Chunk.lag` after the prompt's last image."""


class ChunkImage(msgspec.Struct):
    """An image of which a chunk has some tokens. Its pixels and embeddings stay on rank 0."""

    index: int
    """Among the prompt's images."""
    span: ImageSpan
    lag: int
    """`Chunk.lag` just before it."""


class Chunk(msgspec.Struct, kw_only=True):
    row: int
    start: int
    tokens: list[int]
    state_source: int = 0
    state_slot: int = 0
    snapshots: dict[int, int] = {}
    """State slots by position."""
    samples: bool = False
    scored: list[int] = []
    """The tokens that follow the first of `tokens`, when prompt logprobs are wanted."""
    images: list[ChunkImage] = []
    lag: int = 0
    """How far the images that end before `start` have put a rope on a grid behind the token's place in the cache."""


class Masks(msgspec.Struct, tag=True):
    """What grammars allow. Sent on its own, it completes the decode step that awaits it."""

    bits: bytes = b""
    rows: list[int] = []
    """For each sampled position, its row in `bits` or -1. Empty when no grammar applies."""


class Step(msgspec.Struct, kw_only=True):
    number: int = 0
    table_edits: list[tuple[int, int, int, int]] = []
    """(group, row, block, page). They are applied in stream order, so never under a step that is running."""
    top_logprobs: int | None = None


class Decode(Step, tag=True):
    rows: list[int]
    state_slots: list[int]
    snapshot_slots: list[int]
    size: int
    """On a GPU the batch is padded to so many rows."""
    drafts: int
    awaits_masks: bool = False
    """Masks depend on the tokens of the step before and on the drafts. They are made during the forward pass."""


class Prefill(Step, tag=True):
    joins: list[Join]
    chunks: list[Chunk]
    masks: Masks = msgspec.field(default_factory=Masks)
    riders: Decode | None = None
    """Running sequences that share the forward pass of a lone chunk."""


@dataclass
class StepResult:
    """One entry for each chunk, then one for each row."""

    tokens: list[list[int]]
    finite: list[bool]
    logprobs: list[list[Logprobs]]
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    seconds: float = 0.0
    """How long the step took on the device, or 0 if it also waited for its masks."""


class Lookup(msgspec.Struct, tag=True):
    id: int
    chain: bytes
    held: list[list[tuple[int, int]]]
    """For each group, the block ranges that the engine has itself."""
    counts: bool = True
    """In kvd's counters and its order of eviction."""
    asks_remote: bool = True


class Prefetch(msgspec.Struct, tag=True):
    """Has kvd read objects into its RAM."""

    id: int
    keys: list[bytes]
    """For each group, concatenated."""
    for_s: float


class Release(msgspec.Struct, tag=True):
    lookup: int


class Load(msgspec.Struct, tag=True):
    id: int
    lookup: int
    units: list[list[tuple[int, int]]]
    """For each group, (block, page or slot)."""
    after_step: int


class CancelLoad(msgspec.Struct, tag=True):
    load: int
    """Or a prefetch."""


class Stored(msgspec.Struct, array_like=True):
    group: int
    block: int
    key: bytes
    parent: bytes
    unit: int
    priority: int = 0


class Store(msgspec.Struct, tag=True):
    id: int
    items: list[Stored]
    tenant: int
    after_step: int
    is_urgent: bool = False


class Supersede(msgspec.Struct, tag=True):
    group: int
    keys: list[bytes]


class Touch(msgspec.Struct, tag=True):
    group: int
    keys: list[bytes]


class Done(msgspec.Struct):
    """One rank's answer to a `Lookup`, `Prefetch`, `Load` or `Store`."""

    id: int
    tiers: list[bytes] = []
    """Of a lookup that kvd answered: for each group, the tier of each block."""
    failed: list[tuple[int, int]] = []
    """Of a load: the (group, block) that did not arrive valid."""
    abstains: bool = False
    """Of a lookup that this rank left to the first one on its machine."""


@dataclass
class TierReport:
    """What rank 0 knows of kvd's tiers at one moment. It is the scheduler's only clock."""

    now_s: float = 0.0
    speeds: Sequence[TierSpeed] = ()
    """Empty without a disk or remote tier."""
    speeds_at_s: float = 0.0
    ram_bytes: int = 0
    object_bytes: Sequence[int] = ()
    """For each group."""
    missing_bytes: dict[int, int] = field(default_factory=dict)
    """For each load under way."""


TransferCommand = Lookup | Prefetch | Release | Load | CancelLoad | Store | Supersede | Touch


class Exit(msgspec.Struct, tag=True):
    pass


Command = Prefill | Decode | Masks | TransferCommand | Exit
