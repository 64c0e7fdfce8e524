"""Plays a trace's prompts to a daemon as an engine would, in blocks of 64 tokens that are one page each."""

import numpy as np

from kvd import protocol
from kvd.core.catalog import as_keys
from kvd.sizing.replay import snapshot_places
from shm.headers import PAGE_BYTES

TRACE_BLOCK_TOKENS, BLOCK_TOKENS = 512, 64
TOKEN_BYTES = PAGE_BYTES // BLOCK_TOKENS
_SPLIT = TRACE_BLOCK_TOKENS // BLOCK_TOKENS


def groups(snapshot_pages):
    state = [protocol.GroupSpec("state", "state", snapshot_pages * PAGE_BYTES)] * bool(snapshot_pages)
    return [protocol.GroupSpec("kv", "paged", PAGE_BYTES), *state]


def play(speaker, prompt):
    """Nothing is copied, so the daemon must have no lower tier, which would check the objects."""
    keys = np.repeat(as_keys(prompt.chain), _SPLIT, axis=0)[: prompt.tokens // BLOCK_TOKENS]
    keys[:, 1] += np.arange(len(keys), dtype=np.uint64)
    found = speaker.ask(protocol.Lookup(keys.tobytes(), lease=False))
    _store(speaker, 0, keys, np.arange(found.fork, len(keys)), [0] * (len(keys) - found.fork))
    if len(speaker.groups) > 1:
        resumed = np.frombuffer(found.positions, np.int32).max(initial=0)
        places = snapshot_places(prompt, TRACE_BLOCK_TOKENS, resumed // _SPLIT, found.fork // _SPLIT)
        _store(speaker, 1, keys, np.array([*places], int) * _SPLIT - 1, places.values())


def _store(speaker, group, keys, blocks, priorities):
    if len(blocks):
        columns = keys[blocks], keys[blocks - 1], blocks.astype(np.int32)
        reserved = speaker.ask(protocol.Reserve(group, *(each.tobytes() for each in columns), bytes(priorities)))
        if checksums := bytes(len(reserved.objects.generations)):
            speaker.ask(protocol.Commit(speaker.last_request, 0, checksums))
