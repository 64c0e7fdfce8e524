"""One request on its way through the engine."""

import enum
import itertools
import secrets

import numpy as np

from inferd.engine.commands import Join
from inferd.engine.messages import HitEnd, Logprobs, Request, packed
from inferd.engine.scheduling.caching.snapshots import SnapshotPlan
from inferd.engine.scheduling.images import PromptImages
from inferd.engine.scheduling.origins import Origin
from inferd.models.cache_groups import BLOCK_TOKENS
from inferd.text.grammars.matcher import GrammarError, Matcher
from kvd.client import KEY_BYTES


class Phase(enum.Enum):
    WAITING = enum.auto()
    LOADING = enum.auto()
    PREFILL = enum.auto()
    PAUSED = enum.auto()
    """It gets no further chunk, since a slow tier has turned out to have the rest sooner."""
    DECODE = enum.auto()
    ENDED = enum.auto()


class Residence:
    """What a sequence holds on the device, from its admission to its end or preemption."""

    def __init__(self, row: int, groups: int) -> None:
        self.row = row
        self.pages: list[list[int]] = [[] for _ in range(groups)]
        """By group and block; 0 where there is none. The state group's list stays empty."""
        self.table_edits: dict[tuple[int, int], int] = {}
        self.join: Join | None = None
        self.state_slot = 0
        self.state_source = 0
        """Where the next chunk reads its state: 0 for zeros, a held snapshot, or `state_slot`."""

        self.computed = 0
        """Tokens whose cache entries come from finished steps."""
        self.ahead = 0
        """The most that steps in flight may add to that."""
        self.steps_in_flight = 0
        self.samples_in_flight = 0
        """Steps in flight that bring at least one token."""
        self.published_blocks = 0
        self.tainted_block = -1
        """The MTP block whose first entry lacked its hidden state."""
        self.images_at_hand: set[int] = set()
        """The indices of the images whose pixels or embeddings rank 0 has for a step."""

        self.stored_snapshot = 0
        self.reply_snapshot: tuple[int, int] | None = None
        """(block count, slot): held, and not yet stored."""
        self.flushed_snapshot = 0
        """The block count of a reply snapshot that had to be stored early."""
        self.next_snapshot_slot = 0

    def set_page(self, group: int, block: int, page: int) -> None:
        pages = self.pages[group]
        pages.extend([0] * (block + 1 - len(pages)))
        pages[block] = self.table_edits[group, block] = page

    def set_first_pages(self, group: int, start: int, pages: list[int]) -> None:
        """`set_page` for a whole hit, in a group that has no pages yet."""
        self.pages[group] = [0] * start + pages
        self.table_edits.update(zip(zip(itertools.repeat(group), itertools.count(start)), pages, strict=False))

    def take_table_edits(self) -> list[tuple[int, int, int, int]]:
        edits = [(group, self.row, block, page) for (group, block), page in self.table_edits.items()]
        self.table_edits.clear()
        return edits


class Sequence:
    home: Residence
    """Set while it is admitted."""

    def __init__(
        self, request: Request, root: bytes, matcher: Matcher | None, origin: Origin | None = None, tower: str = ""
    ) -> None:
        """`tower` is the vision tower's identity."""
        self.request = request
        self.origin = origin or Origin()
        self.matcher = matcher
        self.error: str | None = None
        """Ends the request when its step is committed."""
        self.seed = secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed
        self.phase = Phase.WAITING
        self.tokens = packed(request.prompt)
        self.keys: list[bytes] = []
        """One for each whole block of `tokens`. Both only grow, as steps and transfers under way refer to them."""
        self._root = root
        self.images = PromptImages(request.images, root, tower)
        self.extend_keys()
        self.snapshots = SnapshotPlan(request)

        self.demand: list[int] = []
        """While it waits: the units of each pool that admitting it would use up."""
        self.lookup: int | None = None
        self.tiers: list[bytes] | None = None
        """The lookup's answer, once it is there; empty when kvd gave none."""
        self.load: int | None = None
        self.failed_loads = 0
        self.stores_under_way = 0
        self.first_step_s: float | None = None
        self.cached: dict[str, int] | None = None
        self.hit_end: HitEnd | None = None
        self.prompt_logprobs: list[Logprobs] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None and not self.generated

    @property
    def resumable_keys(self) -> list[bytes]:
        """The blocks that a hit may cover. The last token is always computed, as it gives the logits."""
        return [] if self.scores_prompt else self.keys[: (len(self.tokens) - 1) // BLOCK_TOKENS]

    def parent_key(self, block: int) -> bytes:
        return self.keys[block - 1] if block else self._root

    def extend_keys(self) -> None:
        known = len(self.keys)
        if len(self.tokens) >= (known + 1) * BLOCK_TOKENS:
            chain = self.images.chain(self.parent_key(known), self.tokens, known)
            self.keys += [chain[at : at + KEY_BYTES] for at in range(0, len(chain), KEY_BYTES)]

    def allowed_tokens(self, drafts: list[int]) -> np.ndarray | None:
        """The grammar's masks before each draft and after the last, if a grammar applies."""
        if self.matcher is None or self.phase is Phase.ENDED:
            return None
        try:
            return self.matcher.masks(drafts)
        except GrammarError as error:
            self.error = str(error)
            return None
