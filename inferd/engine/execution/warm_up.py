"""Runs every kind of step once before serving, so that no request meets a compile or runs out of memory."""

import itertools
import logging
import time

import torch

from inferd.engine.commands import Chunk, Prefill
from inferd.engine.execution.decode import Decoder
from inferd.engine.execution.graphs import GraphPool
from inferd.engine.execution.piecewise import PiecewiseTrunk
from inferd.engine.execution.prefill import PrefillGraphs, run_prefill
from inferd.engine.execution.short_prefill import ShortPrefill
from inferd.engine.execution.workspace import Workspace
from inferd.models.cache_groups import BLOCK_TOKENS, blocks_for
from inferd_kernels.matmul import WARM_UP_ROWS
from inferd_kernels.moe import WARM_UP_TOKENS

log = logging.getLogger("inferd")
_TIMED_TOKENS = {"cuda": (1024, 4096), "cpu": (32, 192)}


def warm_up(space: Workspace, decoder: Decoder, graphs: bool) -> PrefillGraphs:
    limits = space.plan.limits
    if space.model.tower and space.plan.tower:
        side = space.plan.tower.token_side_pixels
        for tokens in (limits.max_image_tokens, 1):
            space.model.tower(torch.zeros(side, tokens * side, 3, device=space.device), layers=1)
        torch.cuda.empty_cache()  # A graph that is being captured could not take this memory back.
    for index, attention in space.attention.items():
        if index != space.drafts_group:
            attention.warm_up()
    largest = min(limits.max_batched_tokens, limits.max_seqs * limits.max_model_len)
    _prefill(space, decoder, largest, -(-largest // limits.max_model_len))
    _prefill(space, decoder, min(largest, 16 * limits.max_seqs), min(largest, limits.max_seqs))
    for tokens in sorted({*WARM_UP_ROWS, *WARM_UP_TOKENS, BLOCK_TOKENS}):
        if tokens <= min(largest, limits.max_model_len):
            _prefill(space, decoder, tokens, 1)
    _prefill(space, decoder, min(largest, BLOCK_TOKENS), 1, samples=False)
    for rows in WARM_UP_ROWS:
        space.model.logits(space.hidden.new_zeros(rows, space.hidden.shape[1]))
    space.host_tables.fill(0)
    space.tables.zero_()

    torch.cuda.synchronize()
    pool, captured = GraphPool() if graphs else None, PrefillGraphs()
    with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
        # From the largest down, so that the smaller ones reuse its memory.
        if pool:
            for size in reversed(limits.piecewise_sizes):
                captured.piecewise[size] = PiecewiseTrunk(space.model, size, space.device, pool)
            for size, riders in reversed(list(itertools.product(limits.short_prefill_sizes, [0, *limits.rider_sizes]))):
                captured.short.insert(0, ShortPrefill(space, decoder, size, riders, pool))
        for size in reversed(limits.batch_sizes):
            decoder.warm_up(size, pool)
    torch.cuda.synchronize()
    return captured


@torch.inference_mode()
def time_prefills(space: Workspace, decoder: Decoder, graphs: PrefillGraphs) -> list[tuple[int, float]]:
    """The (tokens, seconds) of two prompts, after one that is not timed."""
    limits, timed = space.plan.limits, []
    sizes = [min(size, limits.max_batched_tokens, limits.max_model_len) for size in _TIMED_TOKENS[space.device.type]]
    for tokens in (sizes[0], *sizes):
        started_s = time.perf_counter()
        _prefill(space, decoder, tokens, 1, samples=False, graphs=graphs)
        if space.device.type == "cuda":
            torch.cuda.synchronize()
        timed.append((tokens, time.perf_counter() - started_s))
    space.host_tables.fill(0)
    space.tables.zero_()
    return timed[1:]


def report_late_compiles() -> None:
    """From now on, logs every kernel that the warm-up missed, since a request waits while it compiles or loads."""
    from triton import knobs

    knobs.compilation.listener = lambda src, **_: log.warning("The kernel %s was compiled after the start.", src.name)


def _prefill(
    space: Workspace,
    decoder: Decoder,
    tokens: int,
    seqs: int,
    samples: bool = True,
    graphs: PrefillGraphs | None = None,
) -> None:
    """Every block is page 1, since there may be fewer pages than this. The results are of no use."""
    step = Prefill(joins=[], chunks=[], top_logprobs=1)
    for row in range(1, seqs + 1):
        length = min((tokens + row - 1) // seqs, space.plan.limits.max_model_len)
        step.table_edits += [(group, row, block, 1) for group in space.attention for block in range(blocks_for(length))]
        ids = [token % space.plan.spec.vocab_size for token in range(length)]
        scored = ids if samples and row == 1 and length <= BLOCK_TOKENS else []
        step.chunks.append(Chunk(row=row, start=0, tokens=ids, state_slot=row, samples=samples, scored=scored))
    run_prefill(space, decoder, step, graphs or PrefillGraphs())
