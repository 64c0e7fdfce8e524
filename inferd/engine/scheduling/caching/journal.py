"""What happens to the device's cache, written by the scheduler and read by the thread that tells routers."""

from collections import deque
from typing import NamedTuple

from inferd.engine.messages import Request
from inferd.engine.scheduling.images import PromptImages
from inferd.engine.scheduling.sequence import Sequence
from inferd.models.cache_groups import BLOCK_TOKENS


class Changed(NamedTuple):
    group: int
    keys: list[bytes]
    present: bool


class Named(NamedTuple):
    """The tokens of a stretch of a chain."""

    first_block: int
    parent: bytes
    keys: list[bytes]
    tokens: bytes
    request: Request
    images: PromptImages


class Used(NamedTuple):
    keys: list[bytes]


class Journal:
    def __init__(self) -> None:
        self.entries: deque[Changed | Named | Used] = deque()

    def changed(self, group: int, keys: list[bytes], present: bool) -> None:
        self.entries.append(Changed(group, keys, present))

    def named(self, seq: Sequence, start: int, stop: int) -> None:
        tokens = seq.tokens[start * BLOCK_TOKENS : stop * BLOCK_TOKENS].tobytes()
        self.entries.append(Named(start, seq.parent_key(start), seq.keys[start:stop], tokens, seq.request, seq.images))

    def used(self, keys: list[bytes]) -> None:
        self.entries.append(Used(keys))
