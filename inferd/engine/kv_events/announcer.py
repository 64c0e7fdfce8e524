"""The thread that follows the device's cache and kvd's tiers, and publishes what changes."""

import functools
import threading
import time
from collections import deque
from typing import TypeVar

from inferd.engine.kv_events.ledger import CPU, GPU, STORAGE, Block, Ledger
from inferd.engine.kv_events.token_store import BATCH_BLOCKS, TokenStore
from inferd.engine.kv_events.wire import Sockets, as_event
from inferd.engine.lifeline import fail
from inferd.engine.scheduling.caching.journal import Changed, Journal, Named, Used
from inferd.engine.scheduling.scheduler import Scheduler
from kvd.client import KEY_BYTES, Client, Feed, Forgetting, tenant_label

PERIOD_S = 0.05
_MEDIUM_OF_TIER = {"ram": CPU, "disk": STORAGE}
_SECOND_LOOK_S = 2.0
"""Another engine of this kvd stores a block's tokens a moment after the block."""
_START_OVER_REST_S = 1.0
_START_OVER_SHARE = 0.1
"""Of the thread's time, however often routers subscribe."""

T = TypeVar("T")


class Announcer:
    def __init__(self, sockets: Sockets, scheduler: Scheduler, kvd: Client | None) -> None:
        """The scheduler's cache must still be empty. `kvd` is the engine's client, which has the cache's groups."""
        self._sockets = sockets
        self._groups = groups = scheduler.cache.groups
        self._journal = scheduler.publisher.journal = Journal()
        for index, pool in enumerate(scheduler.cache.pools):
            if groups[index].kind != "optional":
                pool.on_change = functools.partial(self._journal.changed, index)
        self._lead = next((index for index, group in enumerate(groups) if group.kind == "paged"), 0)
        self._ledger = Ledger(self._lead)
        self._forgettings: deque[Forgetting] = deque()
        self._feed: Feed | None = kvd.watch() if kvd else None
        self._tokens: TokenStore | None = TokenStore(kvd, self._forgettings.append) if kvd else None
        self._unnamed: deque[bytes] = deque()
        self._second_looks: deque[tuple[float, list[bytes]]] = deque()
        self._must_start_over, self._must_count_anew, self._rested_s = True, False, 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kv-events", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if self._tokens:
            self._tokens.client.close()
        self._sockets.close()

    def _run(self) -> None:
        try:
            while not self._closing.is_set():
                self._round()
                time.sleep(0 if self._unnamed and self._tokens and self._tokens.client.attached else PERIOD_S)
            self._round()  # The last stores' tokens are what the next start needs.
            self._sockets.publish([{"type": "AllBlocksCleared"}])
        except Exception as error:
            fail(f"publishing KV events failed: {type(error).__name__}: {error}", unexpected=True)

    def _round(self) -> None:
        # In this order, a page that the device has dropped is already seen in kvd, so its tokens are kept.
        forgettings, entries = _take(self._forgettings), _take(self._journal.entries)
        for entry in entries:
            self._note(entry)
        self._follow_kvd()
        self._forget(forgettings)
        self._recover_tokens()
        self._must_start_over |= self._sockets.has_new_subscriber()
        self._must_count_anew |= not self._sockets.answer_replays()
        started_s = time.monotonic()
        if starts_over := (self._must_start_over or self._must_count_anew) and started_s > self._rested_s:
            if self._must_count_anew:
                self._sockets.count_anew()
            self._must_start_over = self._must_count_anew = False
            self._ledger.start_over()
            self._sockets.publish([{"type": "AllBlocksCleared"}])
        self._sockets.publish(as_event(news, self._groups) for news in self._ledger.news())
        if starts_over:
            self._rested_s = started_s + max(_START_OVER_REST_S, (time.monotonic() - started_s) / _START_OVER_SHARE)

    def _note(self, entry: Changed | Named | Used) -> None:
        match entry:
            case Changed(group, keys, present):
                self._ledger.move(group, GPU, keys, present)
            case Named(first_block, parent, keys, tokens, request, images):
                salt = request.cache_salt if request.sent_salt is None else request.sent_salt
                tenant = tenant_label(request.cache_salt) if request.tenant is None else request.tenant
                size = len(tokens) // len(keys)
                for index, key in enumerate(keys):
                    own = tokens[index * size : (index + 1) * size]
                    number = first_block + index
                    self._ledger.name(key, Block(number, parent, own, salt, tenant, images.marks(number)))
                    parent = key
            case Used(keys) if self._tokens:
                self._tokens.touch(keys)

    def _follow_kvd(self) -> None:
        """A block's tokens go to kvd only when its KV has arrived there, so none outlive a forgetting."""
        if self._feed is None or self._tokens is None:
            return
        ledger, numbers = self._ledger, {name: number for number, name in enumerate(self._feed.groups)}
        arrived: dict[bytes, Block] = {}
        while True:
            update = self._feed.read().result()
            if update.is_reset:
                ledger.doubt_kvd(len(self._groups))
            for name, tier, present, joined in update.changes:
                if self._groups[group := numbers[name]].kind == "optional":
                    continue
                keys = [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]
                news = ledger.move(group, _MEDIUM_OF_TIER[tier], keys, present)
                if present and group == self._lead:
                    self._unnamed += filter(ledger.lacks_tokens, news)
                    arrived |= {key: ledger.blocks[key] for key in news if tier == "ram" and key in ledger.blocks}
            if update.is_current:
                ledger.end_doubt()
            if update.is_current or not update.has_daemon:
                self._tokens.store(arrived)
                return

    def _forget(self, forgettings: list[Forgetting]) -> None:
        for forgetting in forgettings:
            if not forgetting.is_by_age:
                blocks = self._ledger.blocks
                covered = set(filter(forgetting.covers, {block.tenant for block in blocks.values()}))
                self._ledger.unname([key for key, block in blocks.items() if block.tenant in covered])
                if self._sockets.keeps_batches:  # They hold the tokens too.
                    self._must_count_anew, self._rested_s = True, 0.0
            forgetting.done()

    def _recover_tokens(self) -> None:
        """Of blocks that an earlier engine stored, or another one."""
        if self._tokens is None or not self._tokens.client.attached:
            return
        now_s, ledger = time.monotonic(), self._ledger
        if is_second := bool(self._second_looks) and self._second_looks[0][0] < now_s:
            keys = self._second_looks.popleft()[1]
        else:
            keys = _take(self._unnamed, BATCH_BLOCKS)
        if keys := list(filter(ledger.lacks_tokens, dict.fromkeys(keys))):
            for key, block in self._tokens.load(keys).items():
                ledger.name(key, block)
            if not is_second and (keys := list(filter(ledger.lacks_tokens, keys))):
                self._second_looks.append((now_s + _SECOND_LOOK_S, keys))


def _take(items: deque[T], most: int | None = None) -> list[T]:
    """Another thread may append meanwhile."""
    return [items.popleft() for _ in range(min(len(items), most or len(items)))]
