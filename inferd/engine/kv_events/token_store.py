"""Keeps blocks' tokens in kvd beside their KV, so that an engine can announce what was stored before it started."""

import struct
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from inferd.engine.kv_events.ledger import Block
from inferd.engine.messages import packed
from inferd.models.cache_groups import BLOCK_TOKENS
from kvd.client import Client, Columns, Forgetting, Group, chain_keys

BATCH_BLOCKS = 1024
_GROUP = "token_ids"
_RECORD = struct.Struct(f"<QQ16s{4 * BLOCK_TOKENS}s")


class TokenStore:
    """Its calls wait for kvd. A record has its block's key, namespace and tenant, and so is forgotten with it."""

    def __init__(self, beside: Client, on_forget: Callable[[Forgetting], None]) -> None:
        self._slots = np.zeros((BATCH_BLOCKS, 1, _RECORD.size), np.uint8)
        groups = [Group(_GROUP, "paged", [self._slots])]
        self.client = Client(beside.directory, beside.namespace, groups, model=beside.model, on_forget=on_forget)

    def store(self, blocks: Mapping[bytes, Block]) -> None:
        """Leaves out the chains that have a salt, since a router needs that too, and kvd must not learn it."""
        by_tenant = defaultdict(list)
        for key, block in blocks.items():
            if not block.salt:
                by_tenant[block.tenant].append(key)
        for tenant, keys in by_tenant.items():
            for start in range(0, len(keys), BATCH_BLOCKS):
                batch = keys[start : start + BATCH_BLOCKS]
                numbers, parents = [blocks[key].number for key in batch], [blocks[key].parent for key in batch]
                for slot, key in enumerate(batch):
                    record = numbers[slot], tenant, parents[slot], blocks[key].tokens
                    _RECORD.pack_into(self._slots.data, slot * _RECORD.size, *record)
                columns = Columns(_GROUP, b"".join(batch), np.arange(len(batch)), numbers, b"".join(parents))
                self.client.store_columns([columns], tenant=tenant).future.result()

    def load(self, keys: list[bytes]) -> dict[bytes, Block]:
        """Those that kvd has, of at most `BATCH_BLOCKS`."""
        failed = self.client.load_keys([Columns(_GROUP, b"".join(keys), np.arange(len(keys)))]).future.result()
        blocks = {}
        for slot, key in enumerate(keys):
            number, tenant, parent, tokens = _RECORD.unpack_from(self._slots.data, slot * _RECORD.size)
            if (_GROUP, slot) not in failed and chain_keys(parent, packed(tokens), BLOCK_TOKENS) == key:
                blocks[key] = Block(number, parent, tokens, "", tenant)
        return blocks

    def touch(self, keys: list[bytes]) -> None:
        self.client.touch({_GROUP: b"".join(keys)})
