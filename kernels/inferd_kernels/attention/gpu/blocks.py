"""Which parts of a prefill step go to cuDNN or cuBLAS. cuDNN builds a plan for every shape, so the shapes are few."""

from dataclasses import dataclass

import torch

from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionLimits, AttentionShape

# Both are in falling order, and end in the grain.
BLOCK_QUERIES = (8192, 4096, 2048)
SEGMENT_KEYS = (24576, 16384, 8192, 4096, 2048)
GRAIN = 2048
# Under this many (query, key) pairs, gathering and merging cost more than cuDNN saves.
MIN_PAIRS = 16 << 20
# A block that ends with a page may be padded by up to this fraction of its size.
PADDING_SHARE = 8
# Partial results that one launch merges.
MERGE_WAYS = 3
# Heads of this size are beyond cuDNN. Their scores go through memory, so many (token, head) rows and keys at a time.
WIDE_HEAD, WIDE_ROWS, WIDE_KEYS = 512, 8192, 8192


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence in a prefill step."""

    first_token: int
    row: int
    start: int
    length: int

    def part(self, start: int, end: int) -> "Span":
        return Span(self.first_token + start - self.start, self.row, start, end - start)


def block_sizes(shape: AttentionShape, limits: AttentionLimits, dtype: torch.dtype) -> list[int]:
    """The numbers of queries that a block may have; none if the libraries cannot serve the shape."""
    if shape.window or shape.head_dim not in (128, 256, WIDE_HEAD) or dtype == torch.float32:
        return []
    most = min(limits.max_tokens, limits.max_len, GRAIN if shape.head_dim == WIDE_HEAD else BLOCK_QUERIES[0])
    fitting = [size for size in BLOCK_QUERIES if size <= most]
    return [size for size in fitting if size * (limits.max_len - size // 2) >= MIN_PAIRS]


def cut_blocks(spans: list[Span], sizes: list[int]) -> tuple[list[Span], list[Span]]:
    """Returns blocks that start on the grain, and what is left before and after them.

    A block has one of the given sizes, or is a span's last and a little shorter.
    """
    blocks, rest = [], []
    for span in spans:
        first = position = -(-span.start // GRAIN) * GRAIN
        end = span.start + span.length
        for size in sizes:
            least = size if end % PAGE_TOKENS else size - size // PADDING_SHARE
            while position + least <= end and size * (position + size // 2) >= MIN_PAIRS:
                blocks.append(span.part(position, min(position + size, end)))
                position += blocks[-1].length
        rest += [span] if position == first else [span.part(span.start, first), span.part(position, end)]
    return blocks, [span for span in rest if span.length]


def segment_sizes(shape: AttentionShape) -> list[int]:
    return [size for size in SEGMENT_KEYS if size <= WIDE_KEYS or shape.head_dim != WIDE_HEAD]


def segments(shape: AttentionShape, keys: int) -> list[tuple[int, int]]:
    """The first `keys` keys, as (first, count)."""
    found, first = [], 0
    for size in segment_sizes(shape):
        while first + size <= keys:
            found.append((first, size))
            first += size
    return found


def segmented_scratch_bytes(shape: AttentionShape, limits: AttentionLimits, dtype: torch.dtype) -> int:
    sizes = block_sizes(shape, limits, dtype)
    if not sizes:
        return 0
    gathered = 2 * shape.kv_heads * min(limits.max_len, segment_sizes(shape)[0]) * shape.head_dim * dtype.itemsize
    partial = sizes[0] * shape.query_heads * (shape.head_dim * dtype.itemsize + 4)
    # Wide heads also hold their scores and shares, and the queries and the output in the order of the KV heads.
    wide = WIDE_ROWS * WIDE_KEYS * (4 + dtype.itemsize) + 2 * partial if shape.head_dim == WIDE_HEAD else 0
    return gathered + (MERGE_WAYS + 1) * partial + wide
