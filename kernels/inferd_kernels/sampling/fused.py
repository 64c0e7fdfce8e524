"""Sampling in Triton: three launches that serve every setting. docs/kernels/sampling.md describes the method."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.sampling import settings as limits
from inferd_kernels.sampling.settings import GROUP_TOKENS, TILE_TOKENS, RowSettings

GROUP = tl.constexpr(GROUP_TOKENS)
TILE = tl.constexpr(TILE_TOKENS)
SCORE_LIMIT = tl.constexpr(limits.SCORE_LIMIT)
MAX_COUNT = tl.constexpr(limits.MAX_COUNT)
NEVER = tl.constexpr(-math.inf)
# The noise spans less than 26, so a token this far below the best is never drawn, and its mass is lost in rounding.
REACH = tl.constexpr(32.0)

# A row's record: these integers, these floats, then (token, bias) pairs with the bans last. All zeros mean greedy.
SEED_LOW, SEED_HIGH, TOP_K, FILTERED, PENALIZED, BIASES, BANS, BANNED_BEFORE = map(tl.constexpr, range(8))
TEMPERATURE, TOP_P, LOG_MIN_P, PRESENCE, FREQUENCY, REPETITION, PAIRS = map(tl.constexpr, range(8, 15))
RECORD = tl.constexpr(PAIRS.value + 2 * (limits.MAX_BIASES + limits.MAX_BANNED_TOKENS))
# A group's summary: its best score, its mass relative to that, its best noisy score, and that token's plain score.
PEAK, MASS, BID, BIDDER, SUMMARY = map(tl.constexpr, range(5))

# Groups that a filter reads at once.
WIDTH = tl.constexpr(32)


@triton.jit
def _real(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(record: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    low, high = tl.load(record + SEED_LOW).to(tl.uint32), tl.load(record + SEED_HIGH).to(tl.uint32)
    place = position.to(tl.uint32)
    first = _mix(_mix(_mix(low ^ 0x9E3779B9) + high) + place)
    second = _mix(_mix(_mix(place ^ 0x7F4A7C15) + low) + high)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - uniform), keeping the precision of the small values: those are the ones that win.
    rest = 1.0 - uniform
    return -tl.log((uniform - (1.0 - rest)) / rest - tl.log(rest))


@triton.jit
def _best(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """The greatest value, and the lowest token that has it."""
    value = tl.max(values)
    return value, tl.min(tl.where(values == value, tokens, 2**31 - 1))


@triton.jit(do_not_specialize=["query_len"], do_not_specialize_on_alignment=["rows", "starts", "drafts", "mask_rows"])
def _score_kernel(
    logits: tl.tensor, logits_stride: int, records: tl.tensor, history: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    drafts: tl.tensor, masks: tl.tensor, mask_rows: tl.tensor, query_len: int, scores: tl.tensor, summaries: tl.tensor,
    leaders: tl.tensor, vocab_size: tl.constexpr,
) -> None:  # fmt: skip
    """Scores one tile of one logit row, and finds the tile's winner as if no filter were set."""
    tile, tiles, index = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    groups = tile * (TILE // GROUP) + tl.arange(0, TILE // GROUP)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    real = tokens < vocab_size
    x = tl.load(logits + index * logits_stride + tokens, real, 0.0).to(tl.float32)
    sequence, step = index // query_len, (index % query_len).to(tl.int32)
    row, position = tl.load(rows + sequence).to(tl.int64), tl.load(starts + sequence) + step + 1
    mask_row = tl.load(mask_rows + index).to(tl.int64)
    record = records + row * RECORD
    temperature, penalized, filtered = (
        _real(record + TEMPERATURE),
        tl.load(record + PENALIZED),
        tl.load(record + FILTERED),
    )
    bans = tl.where(position < tl.load(record + BANNED_BEFORE), tl.load(record + BANS), 0)

    broken = tl.max(tl.where(x < -NEVER, 0, 1))
    x = tl.where(x == x, x, NEVER)
    for pair in range(tl.load(record + BIASES) + bans):
        token = tl.load(record + PAIRS + 2 * pair)
        if token // TILE == tile:
            x += tl.where(tokens == token, _real(record + PAIRS + 2 * pair + 1), 0.0)
    if penalized:
        counts = tl.load(history + row * vocab_size + tokens, real, 0).to(tl.int32)
        for earlier in range(step):
            draft = tl.load(drafts + sequence * (query_len - 1) + earlier)
            counts = tl.where(tokens == draft, tl.minimum(tl.maximum(counts, 0) + 1, MAX_COUNT), counts)
        repetition = _real(record + REPETITION)
        x = tl.where(counts == 0, x, tl.where(x > 0, x / repetition, x * repetition))
        x -= tl.where(counts > 0, _real(record + FREQUENCY) * counts + _real(record + PRESENCE), 0.0)
    x = tl.where(real, tl.minimum(tl.maximum(x, -SCORE_LIMIT), SCORE_LIMIT), NEVER)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * tl.cdiv(vocab_size, 32) + tokens // 32, real, 0)
        x = tl.where((words >> (tokens % 32)) & 1 != 0, x, NEVER)

    if temperature > 0:
        x /= temperature
        noisy = x + _gumbel_noise(record, position, tokens)
        if filtered:
            tl.store(scores + index * tiles * TILE + tokens, x)
            peaks, bids = tl.max(x, 1), tl.max(noisy, 1)
            summary = summaries + (index * tiles * (TILE // GROUP) + groups) * SUMMARY
            tl.store(summary + PEAK, peaks)
            tl.store(summary + MASS, tl.sum(tl.exp(x - tl.where(peaks > NEVER, peaks, 0.0)[:, None]), 1))
            tl.store(summary + BID, bids)
            tl.store(summary + BIDDER, tl.max(tl.where(noisy == bids[:, None], x, NEVER), 1))
        x = noisy
    value, winner = _best(x, tokens)
    leader = leaders + (index * tiles + tile) * 3
    tl.store(leader, value.to(tl.int32, bitcast=True))
    tl.store(leader + 1, winner)
    tl.store(leader + 2, broken)


@triton.jit
def _list_groups(listed: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Writes the indices of the wanted groups to `listed`, for the passes that follow, and returns their number."""
    flags = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(flags, 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def _load_groups(scores: tl.tensor, listed: tl.tensor, first: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    entries = first + tl.arange(0, WIDTH)
    tokens = tl.load(listed + entries, entries < count, 0)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(scores + tokens, (entries < count)[:, None], NEVER), tokens


@triton.jit
def _top_k_bound(peaks: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A score that at least k groups reach, or `low`: the k best tokens lie in the groups that reach it."""
    for _ in range(14):
        middle = (low + high) / 2
        enough = tl.sum((peaks >= middle).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low


@triton.jit
def _top_k_floor(
    scores: tl.tensor, listed: tl.tensor, count: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The k-th best score, or `low` if that is greater. Each pass moves a bound onto an actual score."""
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        reached, least_above, greatest_below = 0, high, NEVER
        for first in range(0, count, WIDTH):
            x, _ = _load_groups(scores, listed, first, count)
            reached += tl.sum((x >= middle).to(tl.int32))
            least_above = tl.minimum(least_above, tl.min(tl.where(x >= middle, x, high)))
            greatest_below = tl.maximum(greatest_below, tl.max(tl.where(x < middle, x, NEVER)))
        low = tl.where(reached >= k, least_above, low)
        high = tl.where(reached > k, high, tl.where(reached == k, low, greatest_below))
    return low


@triton.jit
def _mass(
    scores: tl.tensor, listed: tl.tensor, count: tl.tensor, floor: tl.tensor, rejected: tl.tensor, top: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Of the scores that reach `floor` and exceed `rejected`, relative to the best token's."""
    total = tl.zeros((WIDTH, GROUP), tl.float32)
    for first in range(0, count, WIDTH):
        x, _ = _load_groups(scores, listed, first, count)
        total += tl.where((x >= floor) & (x > rejected), tl.exp(x - top), 0.0)
    return tl.sum(total)


@triton.jit
def _draw(
    scores: tl.tensor, listed: tl.tensor, summary: tl.tuple, floor: tl.tensor, rejected: tl.tensor, record: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The winner among the scores that reach `floor` and exceed `rejected`.

    Once one group's winner is known to qualify, only the groups that bid as much need a second look.
    """
    peaks, bids, bidders = summary
    to_beat = tl.max(tl.where((bidders >= floor) & (bidders > rejected), bids, NEVER))
    count = _list_groups(listed, (peaks >= floor) & (peaks > rejected) & (bids >= to_beat))
    best, winner = NEVER, 0
    for first in range(0, count, WIDTH):
        x, tokens = _load_groups(scores, listed, first, count)
        noisy = x + _gumbel_noise(record, position, tokens)
        value, token = _best(tl.where((x >= floor) & (x > rejected), noisy, NEVER), tokens)
        best, winner = tl.maximum(best, value), tl.where(value > best, token, winner)
    return winner


@triton.jit
def _filter(
    winner: tl.tensor, scores: tl.tensor, summaries: tl.tensor, listed: tl.tensor, groups: tl.tensor, record: tl.tensor,
    position: tl.tensor, tile_groups: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The winner among the tokens that min_p, top_k and top_p keep, given the winner among all."""
    indices = tl.arange(0, tile_groups)
    fields, real = summaries + indices * SUMMARY, indices < groups
    peaks, masses = tl.load(fields + PEAK, real, NEVER), tl.load(fields + MASS, real, 0.0)
    summary = peaks, tl.load(fields + BID, real, NEVER), tl.load(fields + BIDDER, real, NEVER)
    top_k, top_p, log_min_p = tl.load(record + TOP_K), _real(record + TOP_P), _real(record + LOG_MIN_P)
    top = tl.max(peaks)
    total = tl.sum(masses * tl.exp(peaks - top))
    floor = top + tl.maximum(log_min_p, -REACH)
    if (top_k > 0) | (log_min_p > -REACH):
        if top_k > 0:
            floor = _top_k_bound(peaks, top_k, floor, top)
        count = _list_groups(listed, peaks >= floor)
        if top_k > 0:
            floor = _top_k_floor(scores, listed, count, top_k, floor, top)
        if top_p < 1:
            total = _mass(scores, listed, count, floor, NEVER, top)
        if tl.load(scores + winner) < floor:
            winner = _draw(scores, listed, summary, floor, NEVER, record, position)
    # A winner is outside the nucleus if better tokens fill it. Then so is every token that is no better than it.
    score = tl.load(scores + winner)
    unsure = (top_p < 1) & (score < top)
    while unsure:
        better = _list_groups(listed, peaks > score)
        unsure = _mass(scores, listed, better, floor, score, top) >= top_p * total
        if unsure:
            winner = _draw(scores, listed, summary, floor, score, record, position)
            score = tl.load(scores + winner)
            unsure = score < top
    return winner


@triton.jit(do_not_specialize=["query_len"], do_not_specialize_on_alignment=["rows", "starts"])
def _choose_kernel(
    records: tl.tensor, rows: tl.tensor, starts: tl.tensor, query_len: int, scores: tl.tensor, summaries: tl.tensor,
    leaders: tl.tensor, listed: tl.tensor, tokens: tl.tensor, broken: tl.tensor, tiles: tl.constexpr,
    padded_tiles: tl.constexpr,
) -> None:  # fmt: skip
    """Picks one logit row's token."""
    index = tl.program_id(0).to(tl.int64)
    record = records + tl.load(rows + index // query_len).to(tl.int64) * RECORD
    position = tl.load(starts + index // query_len) + index % query_len + 1
    tile = tl.arange(0, padded_tiles)
    leader = leaders + (index * tiles + tl.minimum(tile, tiles - 1)) * 3
    filtered, any_broken = tl.load(record + FILTERED), tl.max(tl.load(leader + 2))
    value, winner = _best(_real(leader), tl.load(leader + 1))
    if (filtered != 0) & (value > NEVER):
        groups: tl.constexpr = tiles * (TILE // GROUP)
        winner = _filter(
            winner, scores + index * tiles * TILE, summaries + index * groups * SUMMARY, listed + index * groups,
            groups, record, position, padded_tiles * (TILE // GROUP),
        )  # fmt: skip
    tl.store(tokens + index, winner)
    tl.store(broken + index, any_broken)


@triton.jit(do_not_specialize=["query_len"], do_not_specialize_on_alignment=["rows", "drafts"])
def _accept_kernel(
    records: tl.tensor, history: tl.tensor, rows: tl.tensor, drafts: tl.tensor, query_len: int, tokens: tl.tensor,
    broken: tl.tensor, accepted: tl.tensor, finite: tl.tensor, vocab_size: int,
) -> None:  # fmt: skip
    """Keeps one sequence's tokens up to the first that is not its draft."""
    sequence = tl.program_id(0)
    row = tl.load(rows + sequence).to(tl.int64)
    penalized = tl.load(records + row * RECORD + PENALIZED) != 0
    count, any_broken, matched = 0, 0, True
    while matched:
        token = tl.load(tokens + sequence * query_len + count)
        any_broken |= tl.load(broken + sequence * query_len + count)
        matched = token == tl.load(drafts + sequence * (query_len - 1) + count, count < query_len - 1, -1)
        seen = history + row * vocab_size + token
        tl.store(seen, tl.minimum(tl.maximum(tl.load(seen, penalized, 0).to(tl.int32), 0) + 1, MAX_COUNT), penalized)
        count += 1
    tl.store(accepted + sequence, count)
    tl.store(finite + sequence, 1 - any_broken)


def _record(settings: RowSettings, vocab_size: int) -> np.ndarray:
    top_k = settings.top_k if 0 < settings.top_k < vocab_size else 0
    filtered = not settings.greedy and (top_k > 0 or settings.top_p < 1 or settings.min_p > 0)
    bans = dict.fromkeys(settings.banned_tokens, -limits.SCORE_LIMIT)
    integers = [settings.seed, settings.seed >> 32, top_k, filtered, settings.penalized]
    integers += [len(settings.logit_bias), len(bans), min(max(settings.banned_before, 0), 2**31 - 1)]
    reals = [0.0 if settings.greedy else settings.temperature, settings.top_p]
    reals += [math.log(settings.min_p) if settings.min_p > 0 else -math.inf]
    reals += [settings.presence_penalty, settings.frequency_penalty, settings.repetition_penalty]
    pairs = np.array([*settings.logit_bias.items(), *bans.items()], [("token", np.uint32), ("bias", np.float32)])
    words = [np.array([x & 0xFFFFFFFF for x in integers], np.uint32), np.array(reals, np.float32), pairs]
    return np.concatenate([x.view(np.int32) for x in words])


class FusedSampler:
    def __init__(self, history: Tensor) -> None:
        self._history = history
        self._records = history.new_zeros(len(history), RECORD.value, dtype=torch.int32)

    def set_row(self, row: int, settings: RowSettings) -> None:
        record = torch.from_numpy(_record(settings, self._history.shape[1]))
        staged = record.pin_memory() if self._records.is_cuda else record
        self._records[row, : len(record)].copy_(staged, non_blocking=True)

    def sample(
        self, logits: Tensor, rows: Tensor, starts: Tensor, drafts: Tensor | None, masks: Tensor, mask_rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        count, vocab_size = logits.shape
        query_len, tiles = count // len(rows), triton.cdiv(vocab_size, TILE_TOKENS)
        groups = tiles * TILE_TOKENS // GROUP_TOKENS
        drafts = rows if drafts is None else drafts.contiguous()  # never read when there are none
        scores = logits.new_empty(count, groups, GROUP_TOKENS, dtype=torch.float32)
        summaries = scores.new_empty(count, groups, SUMMARY.value)
        leaders = rows.new_empty(count, tiles, 3)  # a tile's winning value and token, and whether a logit was broken
        listed, broken = rows.new_empty(count, groups), rows.new_empty(count)
        tokens, accepted, finite = rows.new_empty(len(rows), query_len), torch.empty_like(rows), torch.empty_like(rows)
        _score_kernel[(tiles, count)](
            logits, logits.stride(0), self._records, self._history, rows, starts, drafts, masks, mask_rows, query_len,
            scores, summaries, leaders, vocab_size,
        )  # fmt: skip
        _choose_kernel[(count,)](
            self._records, rows, starts, query_len, scores, summaries, leaders, listed, tokens, broken,
            tiles, triton.next_power_of_2(tiles), num_warps=16,
        )  # fmt: skip
        _accept_kernel[(len(rows),)](
            self._records, self._history, rows, drafts, query_len, tokens, broken, accepted, finite, vocab_size,
            num_warps=1,
        )  # fmt: skip
        return tokens, accepted, finite
