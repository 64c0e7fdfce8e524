"""Keeps blocks' tokens in kvd beside their KV, so that an engine can announce what was stored before it started."""

import struct
from collections import defaultdict
from collections.abc import Callable, Mapping

import msgspec
import numpy as np

from inferd.engine.kv_events.ledger import Block
from inferd.engine.messages import packed
from inferd.engine.scheduling.images import Mark, with_images
from inferd.models.cache_groups import BLOCK_TOKENS
from kvd.client import Client, Columns, Forgetting, Group, Item, chain_keys

BATCH_BLOCKS = 1024
_GROUP = "token_ids"
_RECORD = struct.Struct(f"<QQ16s{4 * BLOCK_TOKENS}s")
_MARKS_GROUP = "image_marks"
_MARKS = struct.Struct("<H4030s")
"""For a block with images: a length, and so many bytes of MessagePack. That holds one for every other token."""


class TokenStore:
    """Its calls wait for kvd. A record has its block's key, namespace and tenant, and so is forgotten with it."""

    def __init__(self, beside: Client, on_forget: Callable[[Forgetting], None]) -> None:
        self._slots = np.zeros((BATCH_BLOCKS, 1, _RECORD.size), np.uint8)
        self._marks = np.zeros((BATCH_BLOCKS, 1, _MARKS.size), np.uint8)
        groups = [Group(_GROUP, "paged", [self._slots]), Group(_MARKS_GROUP, "optional", [self._marks])]
        self.client = Client(
            beside.directory, beside.namespace, groups, model=beside.model, team=beside.team, on_forget=on_forget
        )

    def store(self, blocks: Mapping[bytes, Block]) -> None:
        """Leaves out the chains that have a salt, since a router needs that too, and kvd must not learn it."""
        by_tenant = defaultdict(list)
        for key, block in blocks.items():
            if not block.salt:
                by_tenant[block.tenant].append(key)
        for tenant, keys in by_tenant.items():
            for start in range(0, len(keys), BATCH_BLOCKS):
                batch = keys[start : start + BATCH_BLOCKS]
                items = [item for slot, key in enumerate(batch) for item in self._pack(slot, key, blocks[key])]
                self.client.store(items, tenant=tenant).result()

    def load(self, keys: list[bytes]) -> dict[bytes, Block]:
        """Those that kvd has, of at most `BATCH_BLOCKS`."""
        wanted = [Columns(group, b"".join(keys), np.arange(len(keys))) for group in (_GROUP, _MARKS_GROUP)]
        failed = self.client.load_keys(wanted).future.result()
        blocks = {}
        for slot, key in enumerate(keys):
            number, tenant, parent, tokens = _RECORD.unpack_from(self._slots.data, slot * _RECORD.size)
            marks = () if (_MARKS_GROUP, slot) in failed else self._unpack_marks(slot)
            chained_to = with_images(parent, marks)
            if (_GROUP, slot) not in failed and chain_keys(chained_to, packed(tokens), BLOCK_TOKENS) == key:
                blocks[key] = Block(number, parent, tokens, "", tenant, marks)
        return blocks

    def touch(self, keys: list[bytes]) -> None:
        self.client.touch(dict.fromkeys((_GROUP, _MARKS_GROUP), b"".join(keys)))

    def _pack(self, slot: int, key: bytes, block: Block) -> list[Item]:
        _RECORD.pack_into(self._slots.data, slot * _RECORD.size, block.number, block.tenant, block.parent, block.tokens)
        if block.images:
            marks = msgspec.msgpack.encode(block.images)
            _MARKS.pack_into(self._marks.data, slot * _MARKS.size, len(marks), marks)
        groups = (_GROUP, _MARKS_GROUP) if block.images else (_GROUP,)
        return [Item(group, block.number, key, block.parent, slot) for group in groups]

    def _unpack_marks(self, slot: int) -> tuple[Mark, ...]:
        size_bytes, marks = _MARKS.unpack_from(self._marks.data, slot * _MARKS.size)
        return msgspec.msgpack.decode(marks[:size_bytes], type=tuple[Mark, ...])
