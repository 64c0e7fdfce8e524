"""Makes finished blocks and snapshots findable on the device, and stores them in kvd."""

from collections.abc import Iterable

from inferd.engine.commands import Done, Stored, Supersede, Touch
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.hits import Hit, needed_blocks
from inferd.engine.scheduling.caching.journal import Journal
from inferd.engine.scheduling.caching.snapshots import Keep, Lineage, Snapshot, is_worth_storing_early
from inferd.engine.scheduling.sequence import Phase, Sequence
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.cache_groups import BLOCK_TOKENS


class Publisher:
    def __init__(self, cache: Cache, transfers: Transfers | None) -> None:
        self._cache = cache
        self._transfers = transfers
        self.journal: Journal | None = None
        self._items: dict[int, list[Stored]] = {}
        """By tenant, since a store has one."""
        self._owners: set[Sequence] = set()
        self.stores_under_way: set[int] = set()
        self._lineage = Lineage(max(1, *(group.window_blocks for group in cache.groups)))

    @property
    def is_storing(self) -> bool:
        return bool(self._items or self.stores_under_way)

    def arrived(self, seq: Sequence, hit: Hit) -> None:
        """The sequence has its hit in place. What only the device had goes to kvd again."""
        home = seq.home
        home.published_blocks = home.stored_snapshot = hit.blocks
        if self.journal:
            self.journal.used(seq.keys[: hit.blocks])
        if seq.tiers:
            for index, (group, own, tiers) in enumerate(zip(self._cache.groups, hit.units, hit.tiers, strict=True)):
                for block in needed_blocks(group, hit.blocks):
                    if own[block] and not tiers[block]:
                        self._store(seq, index, block, own[block])
        if self._cache.needs_snapshots:
            seq.snapshots.begin(len(seq.keys), hit.fork)
            if hit.blocks:
                self._supersede(seq, self._lineage.resumed(seq.keys, hit.blocks, hit.fork, seq.snapshots))
                self._renew(seq, hit.blocks)

    def publish_pages(self, seq: Sequence, group: int, blocks: list[int]) -> None:
        pages, keys = seq.home.pages[group], seq.keys
        valued = group not in self._cache.windows  # A window's pages matter only where there is a snapshot.
        if self.journal and blocks:
            self.journal.named(seq, blocks[0], blocks[-1] + 1)
        self._cache.pools[group].publish_all(
            [pages[at] for at in blocks], [keys[at] for at in blocks], valued, seq.origin
        )

    def advance(self, seq: Sequence, snapshots: dict[int, int]) -> None:
        """After a step with finite output. Takes over the held slots in `snapshots`, by block count."""
        home = seq.home
        end = min(home.computed // BLOCK_TOKENS, len(seq.keys))
        for block in range(home.published_blocks, end):
            for index in self._cache.paged:
                if index == self._cache.drafts and block == home.tainted_block:
                    continue
                self.publish_pages(seq, index, [block])
                if index not in self._cache.windows:
                    self._store(seq, index, block, home.pages[index][block])
            if self._cache.needs_snapshots:
                self._at_boundary(seq, block + 1, snapshots.pop(block + 1, 0))
        home.published_blocks = max(home.published_blocks, end)
        self._cache.release_state(*snapshots.values())
        self._cache.slide_windows(home)

    def conclude(self, seq: Sequence, kept_tokens: int) -> None:
        """The sequence ends or is preempted: stores the last snapshot within so many of its reply's tokens."""
        home, state = seq.home, self._cache.state
        if not self._cache.needs_snapshots:
            return
        last = min(home.published_blocks, (len(seq.request.prompt) + kept_tokens) // BLOCK_TOKENS)
        for blocks in (last, last - 1):
            if blocks <= home.stored_snapshot:
                return
            slot = 0 if state is None else self._cache.pools[state].find(seq.keys[blocks - 1])
            if home.reply_snapshot and home.reply_snapshot[0] == blocks:
                slot = home.reply_snapshot[1]
            if self._store_snapshot(seq, blocks, slot, Keep.REPLY):
                return

    def free_a_state_slot(self, running: Iterable[Sequence], may_store: bool = True) -> bool:
        """Gives up one running reply's snapshot. Returns whether its slot can be reused at once, and not after a store.

        A snapshot that is given up unstored is still found at the reply's end, unless its slot was reused.
        """
        holders = [(seq, *seq.home.reply_snapshot) for seq in running if seq.home.reply_snapshot]
        if not holders:
            return False
        seq, blocks, slot = min(holders, key=lambda holder: holder[1] - holder[0].home.stored_snapshot)
        stores = seq.phase is not Phase.ENDED and is_worth_storing_early(blocks, seq.home.stored_snapshot)
        if stores and not may_store:
            return False
        seq.home.reply_snapshot = None
        if stores and self._store_snapshot(seq, blocks, slot, Keep.REPLY):
            seq.home.flushed_snapshot = blocks
        self._cache.release_state(slot)
        return not stores or self._transfers is None

    def flush(self) -> None:
        """Sends what has gathered as one store for each tenant, so that kvd can place it side by side."""
        for tenant, items in self._items.items():
            owners = [seq for seq in self._owners if seq.origin.tenant == tenant]
            self._send(tenant, sorted(items, key=lambda item: item.group), owners)
        self._items, self._owners = {}, set()

    def _send(self, tenant: int, items: list[Stored], owners: list[Sequence]) -> None:
        def stored(done: Done) -> None:
            self.stores_under_way.remove(done.id)
            for item in reversed(items):
                self._cache.pools[item.group].release(item.unit)
            for seq in owners:
                seq.stores_under_way -= 1

        assert self._transfers is not None
        self.stores_under_way.add(self._transfers.store(items, tenant, stored))

    def _at_boundary(self, seq: Sequence, blocks: int, slot: int) -> None:
        home = seq.home
        why = seq.snapshots.reason(blocks)
        if slot:
            assert self._cache.state is not None
            self._cache.pools[self._cache.state].publish(slot, seq.keys[blocks - 1], seq.origin)
            self._cache.release_state(home.reply_snapshot[1] if home.reply_snapshot else 0)
            home.reply_snapshot = (blocks, slot) if why is Keep.REPLY else None
        if why is not Keep.REPLY:
            self._store_snapshot(seq, blocks, slot, why)
            self._cache.release_state(slot)

    def _store_snapshot(self, seq: Sequence, blocks: int, slot: int, why: Keep) -> bool:
        home = seq.home
        pieces = [
            (index, block, slot if index == self._cache.state else home.pages[index][block])
            for index, block in self._snapshot_pieces(blocks)
        ]
        if not all(unit for _, _, unit in pieces):
            return False
        for index, block, unit in pieces:
            self._cache.pools[index].set_valued(seq.keys[block], True)
            self._store(seq, index, block, unit, why.priority)
        home.stored_snapshot = blocks
        early = self._lineage.withdraw(seq.keys, home.flushed_snapshot) if home.flushed_snapshot else []
        home.flushed_snapshot = 0
        self._lineage.made(seq.keys, blocks, why)
        self._supersede(seq, early)
        return True

    def _renew(self, seq: Sequence, resumed_at: int) -> None:
        """A request's marks count as used, so that the last user message's snapshot outlives a tool loop."""
        passed_over: dict[int, list[bytes]] = {}
        for blocks in (resumed_at, *seq.snapshots.marks):
            for index, block in self._snapshot_pieces(blocks):
                self._cache.pools[index].set_valued(seq.keys[block], True)
                if blocks < resumed_at:
                    passed_over.setdefault(index, []).append(seq.keys[block])
        if self._transfers is not None:
            for index, keys in passed_over.items():
                self._transfers.send(Touch(index, keys))

    def _supersede(self, seq: Sequence, dead: list[Snapshot]) -> None:
        """Puts them first in eviction, but for the blocks of a window that the sequence's own snapshots have too."""
        if not dead:
            return
        pieces = {
            (index, snapshot.last_keys[block - snapshot.blocks])
            for snapshot in dead
            for index, block in self._snapshot_pieces(snapshot.blocks)
        }
        for blocks in (*self._lineage.kept(seq.keys), *seq.snapshots.marks):
            pieces -= {(index, seq.keys[block]) for index, block in self._snapshot_pieces(blocks)}
        for index in {index for index, _ in pieces}:
            keys = sorted(key for group, key in pieces if group == index)
            for key in keys:
                self._cache.pools[index].set_valued(key, False)
            if self._transfers is not None:
                self._transfers.send(Supersede(index, keys))

    def _snapshot_pieces(self, blocks: int) -> list[tuple[int, int]]:
        return [
            (index, block)
            for index, group in enumerate(self._cache.groups)
            if group.kind in ("state", "window")
            for block in needed_blocks(group, blocks)
        ]

    def _store(self, seq: Sequence, group: int, block: int, unit: int, priority: int = 0) -> None:
        if self._transfers is None or seq.origin.forgotten:
            return
        self._cache.pools[group].hold(unit)
        item = Stored(group, block, seq.keys[block], seq.parent_key(block), unit, priority)
        self._items.setdefault(seq.origin.tenant, []).append(item)
        if seq not in self._owners:
            self._owners.add(seq)
            seq.stores_under_way += 1
