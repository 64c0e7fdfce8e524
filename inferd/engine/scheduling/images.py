"""Where a prompt's images lie, and how they enter its keys and its rope positions."""

import bisect
import itertools
from array import array
from typing import NamedTuple

from inferd.engine.commands import ChunkImage
from inferd.engine.messages import ImageSpan
from inferd.models.cache_groups import BLOCK_TOKENS
from kvd.client import KEY_BYTES, chain_keys, root_key


class Mark(NamedTuple):
    """An image that has tokens in a block."""

    digest: bytes
    key: bytes
    offset: int
    """From the block's start to the image's, which is negative if it begins in an earlier block."""


class PromptImages:
    def __init__(self, spans: list[ImageSpan], root: bytes, tower: str) -> None:
        self.spans = spans
        self.keys = [
            root_key(root=root, tower=tower, image=span.digest, rows=span.rows, columns=span.columns) for span in spans
        ]
        """Each names an image's embeddings, wherever in a prompt it lies."""
        self._starts, self._ends = [span.start for span in spans], [span.end for span in spans]
        self._lags = [0, *itertools.accumulate(span.lag for span in spans)]

    def between(self, start: int, end: int) -> range:
        """The indices of those with a token between two positions."""
        return range(bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end))

    def around(self, position: int) -> ImageSpan | None:
        """The one that a cut before this position would divide."""
        return next((self.spans[index] for index in self.between(position, position)), None)

    def lag_at(self, position: int) -> int:
        return self._lags[bisect.bisect_right(self._ends, position)]

    def of_chunk(self, start: int, end: int) -> list[ChunkImage]:
        return [ChunkImage(index, self.spans[index], self._lags[index]) for index in self.between(start, end)]

    def marks(self, block: int) -> tuple[Mark, ...]:
        start = block * BLOCK_TOKENS
        indices = self.between(start, start + BLOCK_TOKENS)
        return tuple(Mark(self.spans[at].digest, self.keys[at], self._starts[at] - start) for at in indices)

    def chain(self, parent: bytes, tokens: array, first_block: int) -> bytes:
        """The keys of the whole blocks from `first_block` on. An image enters the chain before its first block."""
        chain, done = b"", first_block * BLOCK_TOKENS
        for block in sorted({start // BLOCK_TOKENS for start in self._starts if start >= done}):
            if links := chain_keys(parent, tokens[done : block * BLOCK_TOKENS], BLOCK_TOKENS):
                chain, parent, done = chain + links, links[-KEY_BYTES:], block * BLOCK_TOKENS
            parent = with_images(parent, self.marks(block))
        return chain + chain_keys(parent, tokens[done:], BLOCK_TOKENS)


def with_images(parent: bytes, marks: tuple[Mark, ...]) -> bytes:
    """What a block's key is chained to: its parent, and each image that begins in it."""
    for mark in marks:
        if mark.offset >= 0:
            parent = root_key(parent=parent, image=mark.key, offset=mark.offset)
    return parent
