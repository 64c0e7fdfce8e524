"""vLLM's events, and the two sockets on which they leave."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import zmq

from inferd.config import KvEvents
from inferd.engine.kv_events.ledger import MEDIA, RUN_BLOCKS, Block, Removed, Stored
from inferd.engine.messages import packed
from inferd.errors import StartupError
from inferd.models.cache_groups import BLOCK_TOKENS, AttentionGroup, CacheGroup

_KINDS = {"paged": "full_attention", "window": "sliding_window", "state": "mamba"}
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]
_MAX_RECEIVED_BYTES = 4096
_REQUESTS_AT_ONCE = 16
_LAST_BATCHES_MS = 1000

Event = dict[str, Any]


def as_event(news: Stored | Removed, groups: Sequence[CacheGroup]) -> Event:
    event: Event = {
        "type": "BlockStored" if isinstance(news, Stored) else "BlockRemoved",
        "block_hashes": list(map(_hash, news.keys)),
        "medium": MEDIA[news.medium],
        "group_idx": news.group,
    }
    if isinstance(news, Removed):
        return event
    first, group = news.blocks[0], groups[news.group]
    event |= {
        "parent_block_hash": _hash(first.parent) if first.number else None,
        "token_ids": packed(b"".join(block.tokens for block in news.blocks)).tolist(),
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "lora_name": None,
        "kv_cache_spec_kind": _KINDS[group.kind],
    }
    if any(extra_keys := list(map(_extra_keys, news.blocks))):
        event["extra_keys"] = extra_keys
    if isinstance(group, AttentionGroup) and group.window:
        event["kv_cache_spec_sliding_window"] = group.window
    return event


def _extra_keys(block: Block) -> list[Any] | None:
    """What, beside its tokens, tells a block from others."""
    images: list[Any] = [(mark.digest.hex(), mark.offset) for mark in block.images]
    return images + ([block.salt] if block.salt and not block.number else []) or None


def _hash(key: bytes) -> int:
    return int.from_bytes(key[:8])


class Sockets:
    """Only one thread at a time may use them. Making them raises `StartupError`."""

    def __init__(self, config: KvEvents) -> None:
        self._topic = config.topic.encode(errors="replace")
        self._number = 0
        self._context = zmq.Context()
        self._context.maxmsgsize = _MAX_RECEIVED_BYTES
        self._context.linger = _LAST_BATCHES_MS
        # Unlike a PUB socket, this one says when a router subscribes.
        self._live = self._socket(zmq.XPUB, config.hwm, config.endpoint, _is_bound(config.endpoint))
        self._live.xpub_verbose = True
        self._replay = None
        if config.replay_endpoint:
            self._replay = self._socket(zmq.ROUTER, 2 * config.buffer_steps + 2, config.replay_endpoint, True)
        self._kept: deque[list[bytes]] = deque(maxlen=config.buffer_steps if self._replay else 0)

    @property
    def keeps_batches(self) -> bool:
        return bool(self._kept)

    def has_new_subscriber(self) -> bool:
        found = False
        while self._live.poll(0):
            found |= self._live.recv().startswith(b"\1")
        return found

    def answer_replays(self) -> bool:
        """Returns false if a router has asked for batches that are no longer kept."""
        had_all = True
        for _ in range(_REQUESTS_AT_ONCE):
            if self._replay is None or not self._replay.poll(0):
                break
            if len(frames := self._replay.recv_multipart()) == 3:
                skipped = int.from_bytes(frames[2]) - (self._number - len(self._kept))
                had_all &= skipped >= 0
                for batch in [*list(self._kept)[max(0, skipped) :], _END_OF_REPLAY]:
                    self._replay.send_multipart([frames[0], b"", *batch], copy=False)
        return had_all

    def count_anew(self) -> None:
        """As after a restart, which is what makes a router give up on the batches that it has missed."""
        self._number = 0
        self._kept.clear()

    def publish(self, events: Iterable[Event]) -> None:
        batch: list[Event] = []
        blocks = 0
        for event in events:
            batch.append(event)
            if (blocks := blocks + len(event.get("block_hashes", ()))) >= RUN_BLOCKS:
                self._send(batch)
                batch, blocks = [], 0
        if batch:
            self._send(batch)

    def close(self) -> None:
        self._context.destroy()

    def _send(self, events: list[Event]) -> None:
        frames = [self._topic, self._number.to_bytes(8), msgspec.msgpack.encode([time.time(), events, 0])]
        self._number += 1
        self._live.send_multipart(frames)
        self._kept.append(frames)

    def _socket(self, kind: int, most_unsent: int, endpoint: str, binds: bool) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.sndhwm, socket.ipv6 = most_unsent, "[" in endpoint
        try:
            (socket.bind if binds else socket.connect)(endpoint.replace("tcp://lo:", "tcp://127.0.0.1:"))
        except zmq.ZMQError as error:
            self.close()
            action = "listen on" if binds else "connect to"
            raise StartupError(
                f"--kv-events-config: cannot {action} {endpoint!r}: {zmq.strerror(error.errno or 0)}"
            ) from None
        return socket


def _is_bound(endpoint: str) -> bool:
    """vLLM's rule, with `lo` added: any other address is a router's."""
    return "*" in endpoint or "::" in endpoint or endpoint.startswith(("ipc://", "tcp://lo:"))
