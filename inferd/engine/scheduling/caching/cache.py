"""Gives sequences their pages and slots, and takes them back."""

from collections.abc import Sequence as Many

from inferd.engine.scheduling.caching.hits import Hit, find_hit, needed_blocks
from inferd.engine.scheduling.caching.pool import Pool
from inferd.engine.scheduling.sequence import Residence, Sequence
from inferd.models.cache_groups import BLOCK_TOKENS, CacheGroup, blocks_for


class Cache:
    """The device's cache: one pool for each group. Only what no step in flight touches is ever released."""

    def __init__(self, groups: Many[CacheGroup], units: Many[int]) -> None:
        self.groups = groups
        self.pools = [Pool(count) for count in units]
        self.paged = [index for index, group in enumerate(groups) if group.kind != "state"]
        self.windows = [index for index, group in enumerate(groups) if group.kind == "window"]
        self.state = next((index for index, group in enumerate(groups) if group.kind == "state"), None)
        self.drafts = next((index for index, group in enumerate(groups) if group.kind == "optional"), None)
        self.needs_snapshots = bool(self.windows) or self.state is not None

    def find(self, seq: Sequence, tiers: list[bytes]) -> Hit:
        keys = seq.resumable_keys
        return find_hit(self.groups, [pool.find_all(keys) for pool in self.pools], tiers)

    def demand(self, seq: Sequence, hit: Hit) -> list[int]:
        """For each pool, the available units that admitting this sequence uses up."""
        demand = []
        for index, (group, pool) in enumerate(zip(self.groups, self.pools, strict=True)):
            own = hit.units[index][needed_blocks(group, hit.blocks).start : hit.blocks]
            if group.kind == "state":
                demand.append(1 + sum(unit != 0 and not pool.is_held(unit) for unit in own))
            else:
                demand.append(
                    len(self._first_blocks(seq, group, hit)) + len(own) - sum(map(pool.is_held, filter(None, own)))
                )
        return demand

    def move_in(self, seq: Sequence, hit: Hit, row: int) -> list[list[tuple[int, int]]]:
        """Takes what `demand` counted. Returns, by group, the (block, unit) that kvd has to fill."""
        home = seq.home = Residence(row, len(self.groups))
        loads: list[list[tuple[int, int]]] = [[] for _ in self.groups]
        for index, (group, pool) in enumerate(zip(self.groups, self.pools, strict=True)):
            own = hit.units[index]
            needed = needed_blocks(group, hit.blocks)
            for block in needed:  # Before any allocation, which could evict them.
                if own[block]:
                    pool.hold(own[block])
            if group.kind == "state":
                home.state_slot = pool.allocate()
                for block in needed:
                    home.state_source = own[block] or home.state_slot
                    if not own[block]:
                        loads[index].append((block, home.state_slot))
                continue
            tiers, pages = hit.tiers[index], own[needed.start : needed.stop]
            missing = [block for block in needed if tiers[block] and not own[block]]
            loads[index] = list(zip(missing, pool.allocate_many(len(missing)), strict=True))
            for block, page in loads[index]:
                pages[block - needed.start] = page
            home.set_first_pages(index, needed.start, pages)
            for block in self._first_blocks(seq, group, hit):
                home.set_page(index, block, pool.allocate())
        return loads

    def reach(self, home: Residence) -> int:
        """The length to which this sequence could grow with the pages that are available."""
        return min(len(home.pages[index]) + self.pools[index].available for index in self.paged) * BLOCK_TOKENS

    def grow(self, home: Residence, tokens: int) -> None:
        """To a length within `reach`."""
        for index in self.paged:
            for block in range(len(home.pages[index]), blocks_for(tokens)):
                home.set_page(index, block, self.pools[index].allocate())

    def drop_page(self, home: Residence, group: int, block: int) -> None:
        self.pools[group].release(home.pages[group][block])
        home.set_page(group, block, 0)

    def slide_windows(self, home: Residence) -> None:
        """Keeps the windows of the last two boundaries: a stop string may yet end the reply before the last."""
        for index in self.windows:
            block = home.computed // BLOCK_TOKENS - self.groups[index].window_blocks - 2
            while block >= 0 and home.pages[index][block]:
                self.drop_page(home, index, block)
                block -= 1

    def release_state(self, *slots: int) -> None:
        for slot in slots:
            if slot:
                assert self.state is not None
                self.pools[self.state].release(slot)

    def move_out(self, home: Residence) -> None:
        for index in self.paged:
            for page in reversed(home.pages[index]):  # So that a chain is evicted from its tail.
                if page:
                    self.pools[index].release(page)
        source = home.state_source if home.state_source != home.state_slot else 0
        reply = home.reply_snapshot[1] if home.reply_snapshot else 0
        self.release_state(home.state_slot, source, home.next_snapshot_slot, reply)

    @staticmethod
    def _first_blocks(seq: Sequence, group: CacheGroup, hit: Hit) -> range:
        """A prompt's pages are all taken at once, but for windows, which move on chunk by chunk."""
        end = blocks_for(len(seq.tokens))
        if group.kind == "window":
            end = min(end, max(hit.blocks, group.window_blocks) + 1)
        return range(hit.blocks, end)
