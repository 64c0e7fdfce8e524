"""Cuts a step into the pieces that the Triton attention runs: on the host, or on the GPU for a CUDA graph.

A sequence's queries are packed as rows, `token * group + head within the group`, so that the heads that share a KV
head read it once. A tile is a run of rows; a piece is a tile with a range of keys. A tile with far more than its share
of the step's keys becomes several pieces, whose partial results go to numbered slots and are then merged.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.attention.gpu.blocks import Span
from inferd_kernels.attention.gpu.tiling import MAX_WAVES, WAVE_PAGES, Tiling
from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionLimits, AttentionShape

# A piece: first row, rows, table row, position less token index, first key, end key, slot or -1, and padding.
PIECE_FIELDS = tl.constexpr(8)
# A merge: first row, rows, first slot, slots. Unused pieces and merges have no rows.
MERGE_FIELDS = tl.constexpr(4)

_PIECE_PAGES = 2
_MERGE_PAGES = 4  # A merge takes about as long as so many pages.
_ALIKE = 1.25
"""Tiles count as alike while the longest is at most so many times the mean."""
_PAGE = tl.constexpr(PAGE_TOKENS)
_WAVE_PAGES = tl.constexpr(WAVE_PAGES)


@dataclass(frozen=True)
class Work:
    tiling: Tiling
    pieces: Tensor
    merges: Tensor
    slots: int
    tile_rows: int
    """The most rows in any tile."""
    gaps: bool
    """Whether any page may be missing."""
    mutual: bool = False
    """Whether each row sees the keys ahead of it, up to its piece's end."""


def upload(numbers: np.ndarray, device: torch.device) -> Tensor:
    """Copies through a pinned buffer of its own, which torch reuses only after the copy has run."""
    host = torch.from_numpy(numbers.astype(np.int32))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def prefill_work(
    shape: AttentionShape,
    tiling: Tiling,
    wave: int,
    spans: list[Span],
    device: torch.device,
    eager: bool = False,
    mutual: bool = False,
) -> Work:
    """Unless `eager`, a tile is split only where that gains more than writing and merging the results costs.

    With `mutual`, the tokens of each span see one another.
    """
    tiles = []
    for span in spans:
        shift, end_row = span.start - span.first_token, (span.first_token + span.length) * shape.group
        for first_row in range(span.first_token * shape.group, end_row, tiling.rows):
            rows = min(tiling.rows, end_row - first_row)
            first_key = shape.first_visible(first_row // shape.group + shift)
            end_key = ((end_row if mutual else first_row + rows) - 1) // shape.group + shift + 1
            pages = (end_key - 1) // PAGE_TOKENS - first_key // PAGE_TOKENS + 1
            tiles.append((pages, first_row, rows, span.row, shift, first_key, end_key))
    tiles.sort(reverse=True)

    pieces, merges, slots = [], [], 0
    for cuts, (pages, first_row, rows, row, shift, first_key, end_key) in zip(
        _cuts([tile[0] for tile in tiles], wave, eager), tiles, strict=True
    ):
        if not cuts or (pages - cuts[0] < _MERGE_PAGES and not eager):
            pieces.append((first_row, rows, row, shift, first_key, end_key, -1, 0))
            continue
        edges = [first_key, *((first_key // PAGE_TOKENS + cut) * PAGE_TOKENS for cut in cuts), end_key]
        for slot, keys in enumerate(itertools.pairwise(edges), slots):
            pieces.append((first_row, rows, row, shift, *keys, slot, 0))
        merges.append((first_row, rows, slots, len(cuts) + 1))
        slots += len(cuts) + 1
    pieces.sort(key=lambda piece: piece[4] - piece[5])  # The longest start first, so that the last wave is short.
    on_device = upload(np.concatenate((np.ravel(pieces), np.ravel(merges))), device)
    size = len(pieces) * PIECE_FIELDS.value
    lists = on_device[:size].view(-1, PIECE_FIELDS.value), on_device[size:].view(len(merges), MERGE_FIELDS.value)
    return Work(tiling, *lists, slots, tiling.rows, gaps=False, mutual=mutual)


def _cuts(tiles: list[int], wave: int, eager: bool) -> list[list[int]]:
    """For tiles of so many pages, in falling order: the pages at which each one's further pieces begin."""

    def evenly(pages: int, pieces: int) -> list[int]:
        pieces = min(pieces, pages if eager else pages // _PIECE_PAGES)
        return [pages * index // pieces for index in range(1, pieces)]

    total, last = sum(tiles), len(tiles) % wave
    if 2 * len(tiles) <= wave or tiles[0] > _ALIKE * total / len(tiles):
        target = wave * min(MAX_WAVES, max(1, total // (wave * WAVE_PAGES)))
        return [evenly(pages, pages * target // total) for pages in tiles]
    # The tiles are alike, as those of a chunk after a long history, so only those of the last wave need cutting.
    whole: list[list[int]] = [[] for _ in tiles[last:]]
    rest = tiles[len(whole) :]
    if 2 * last <= wave:
        return [*whole, *(evenly(pages, wave // last) for pages in rest)]
    # Each gives a small piece to one of the multiprocessors that would idle, which takes so many in turn.
    turns = -(-last // (wave - last))
    return [*whole, *([pages - pages // (turns + 1)] if pages > turns else [] for pages in rest)]


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit(
    do_not_specialize=["sequences", "query_len", "first_key", "key_limit", "wave", "waves", "merges", "tile_rows"],
    do_not_specialize_on_alignment=["rows_ptr", "starts_ptr", "lasts_ptr"],
)
def _decode_work_kernel(
    rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lasts_ptr: tl.tensor | None,
    pieces_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    sequences: int,
    query_len: int,
    first_key: int,
    key_limit: int,
    wave: int,
    waves: int,
    merges: int,
    tile_rows: int,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Every program works out the whole step, and writes the piece and the merge that have its number."""
    number = tl.program_id(0)
    tiles_each = tl.cdiv(query_len * GROUP, tile_rows)
    tile = tl.arange(0, TILES)
    sequence, row_offset = tile // tiles_each, tile % tiles_each * tile_rows
    real = sequence < sequences
    start = tl.load(starts_ptr + sequence, real, 0)
    table_row = tl.load(rows_ptr + sequence, real, 0)
    first_row = sequence * query_len * GROUP + row_offset
    rows = tl.minimum(tile_rows, query_len * GROUP - row_offset)
    begin = tl.maximum(start + row_offset // GROUP - WINDOW + 1 if WINDOW > 0 else tl.zeros_like(start), first_key)
    end = tl.minimum(start + tl.cdiv(row_offset + rows, GROUP), key_limit)
    if lasts_ptr is not None:
        # No key lies past the last real token. A tile of padding keeps one key, so that its output is written.
        last = tl.load(lasts_ptr + sequence, real, 0)
        end = tl.minimum(end, start + last + 1)
        begin = tl.where(row_offset // GROUP > last, end - 1, begin)
    pages = tl.where(real, tl.maximum(1, tl.cdiv(end, _PAGE) - begin // _PAGE), 0)

    total = tl.sum(pages)
    target = wave * tl.minimum(waves, tl.maximum(1, total // (wave * _WAVE_PAGES)))
    splits = tl.minimum(tl.maximum(1, pages * target // total), pages)
    first_piece = tl.cumsum(splits, 0) - splits
    slots = tl.where(splits > 1, splits, 0)
    first_slot = tl.cumsum(slots, 0) - slots

    mine = (first_piece <= number) & (number < first_piece + splits)
    split, divisor = number - first_piece, tl.maximum(1, splits)
    piece = pieces_ptr + number * PIECE_FIELDS
    tl.store(piece, _pick(first_row, mine))
    tl.store(piece + 1, _pick(rows, mine))
    tl.store(piece + 2, _pick(table_row, mine))
    tl.store(piece + 3, _pick(start - sequence * query_len, mine))
    tl.store(piece + 4, _pick(tl.maximum(begin, (begin // _PAGE + pages * split // divisor) * _PAGE), mine))
    tl.store(piece + 5, _pick(tl.minimum(end, (begin // _PAGE + pages * (split + 1) // divisor) * _PAGE), mine))
    tl.store(piece + 6, _pick(tl.where(splits > 1, first_slot + split, -1), mine))
    if number < merges:
        mine = (splits > 1) & (tl.cumsum((splits > 1).to(tl.int32), 0) == number + 1)
        merge = merges_ptr + number * MERGE_FIELDS
        tl.store(merge, _pick(first_row, mine))
        tl.store(merge + 1, _pick(rows, mine))
        tl.store(merge + 2, _pick(first_slot, mine))
        tl.store(merge + 3, _pick(splits, mine))


def decode_work(
    shape: AttentionShape,
    limits: AttentionLimits,
    tiling: Tiling,
    wave: int,
    table: Tensor,
    rows: Tensor,
    starts: Tensor,
    query_len: int,
    first_key: int = 0,
    lasts: Tensor | None = None,
) -> Work:
    """The sizes of the lists depend on the number of sequences alone, so a graph serves any lengths.

    With `lasts`, each sequence's queries after that index are padding, and no page that the others see is missing.
    """
    sequences = rows.shape[0]
    tiles_each = triton.cdiv(query_len * shape.group, tiling.rows)
    tiles = sequences * tiles_each
    # A few tiles divide one wave evenly enough, and unused pieces cost a short context time.
    waves = min(MAX_WAVES, triton.cdiv(MAX_WAVES * tiles, wave))
    if shape.window:
        waves = min(waves, max(1, tiles * (shape.window // PAGE_TOKENS + 4) // (wave * WAVE_PAGES)))
    # Equal tiles that fill over half of the waves are never split, and a merge that finds no work still takes 10 us.
    if lasts is not None and 2 * tiles > waves * wave:
        waves = 0
    slots = waves * wave
    pieces = table.new_empty((max(slots, 1) + tiles - 1, PIECE_FIELDS.value))
    merges = table.new_empty((min(tiles, slots // 2), MERGE_FIELDS.value))
    # One compiled kernel serves every decode batch. A padded chunk comes alone, and must not be sized for a full one.
    most_tiles = tiles if lasts is not None else max(tiles, limits.max_seqs * tiles_each)
    _decode_work_kernel[(pieces.shape[0],)](
        rows, starts, lasts, pieces, merges, sequences, query_len, first_key, table.shape[1] * PAGE_TOKENS,
        wave, waves, merges.shape[0], tiling.rows,
        shape.group, shape.window, triton.next_power_of_2(max(128, most_tiles)),
    )  # fmt: skip
    return Work(tiling, pieces, merges, slots, min(tiling.rows, query_len * shape.group), gaps=lasts is None)
