"""One forward pass over chunks of prompts, and over the running sequences that ride with them."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import torch

from inferd.engine.commands import Prefill, StepResult
from inferd.engine.execution.decode import Decoder
from inferd.engine.execution.image_tokens import in_chunk, tokens_and_positions
from inferd.engine.execution.milestones import MARKED_TOKENS
from inferd.engine.execution.piecewise import PiecewiseTrunk
from inferd.engine.execution.results import Pending, Report, logprob_tensors, read_logprobs
from inferd.engine.execution.short_prefill import ShortPrefill
from inferd.engine.execution.workspace import Workspace, gdn_sequence
from inferd.engine.limits import SCORED_ROWS
from inferd.models.batch import Batch, ImageTokens
from inferd.models.cache_groups import BLOCK_TOKENS, blocks_for
from inferd_kernels.attention import AttentionStep
from inferd_kernels.sampling import top_logprobs


@dataclass
class PrefillGraphs:
    short: list[ShortPrefill] = field(default_factory=list)
    """In ascending order of size."""
    piecewise: dict[int, PiecewiseTrunk] = field(default_factory=dict)
    """By size."""


def run_prefill(
    space: Workspace, decoder: Decoder, step: Prefill, graphs: PrefillGraphs, images: ImageTokens | None = None
) -> Pending[StepResult]:
    for join in step.joins:
        space.join(join)
    space.edit_tables(step)
    chunks, riders = step.chunks, step.riders
    if riders:
        decoder.draft(riders)
    lengths = [len(chunk.tokens) for chunk in chunks]
    firsts = [0, *itertools.accumulate(lengths)]
    tokens, positions, owners = space.upload(
        *np.concatenate([tokens_and_positions(chunk, space.plan.tower) for chunk in chunks], axis=1),
        np.repeat(np.arange(len(chunks)), lengths),
    )
    sampling = [index for index, chunk in enumerate(chunks) if chunk.samples]
    if graph := next((graph for graph in graphs.short if graph.takes(step)), None):
        hidden, logits = graph.forward(chunks[0])
    else:
        gdn = space.gdn.prefill([gdn_sequence(chunk) for chunk in chunks]) if space.gdn else None
        groups = [index for index in space.attention if index != space.drafts_group]
        batch = Batch(positions, _attention(space, step, groups), gdn, images)
        size, drafts = (decoder.size_of(riders), riders.drafts) if riders else (0, 0)
        padded = 0 if images else space.plan.limits.piecewise_size_for(len(tokens) + size * (drafts + 1))
        needs_hidden = sampling or space.drafts_group is not None or any(chunk.scored for chunk in chunks)
        ends = space.upload([firsts[index + 1] - 1 for index in sampling])[0] if needs_hidden else None
        trunk_of = graphs.piecewise.get(padded) or space.model.trunk
        hidden, logits = decoder.forward_with(trunk_of, size, drafts, tokens, batch, ends)

    sums = torch.zeros(len(chunks), device=space.device).index_add_(0, owners, hidden.sum(-1, dtype=torch.float32))
    tensors = {"finite": sums.isfinite()}
    if sampling:
        tensors |= _sample(space, step, logits)
    for index, chunk in enumerate(chunks):
        if chunk.scored:
            scores = _score(space, hidden[firsts[index] :], chunk.scored, step.top_logprobs or 0)
            tensors |= logprob_tensors(f"prompt{index}:", scores)
    if space.drafts_group is not None:
        batch = Batch(positions, _attention(space, step, [space.drafts_group]), images=images)
        _fill_draft_pages(space, space.drafts_group, step, tokens, hidden, batch, firsts)

    def read(values: dict[str, list]) -> StepResult:
        result = StepResult([[] for _ in chunks], values["finite"], [[] for _ in chunks])
        logprobs = read_logprobs("logprobs", values)
        for at, index in enumerate(sampling):
            result.tokens[index] = values["tokens"][at]
            result.finite[index] &= bool(values["finite_logits"][at])
            result.logprobs[index] = logprobs[at : at + 1]
        result.prompt_logprobs = {index: read_logprobs(f"prompt{index}:", values) for index in range(len(chunks))}
        return result

    return Pending(*_followed_by((tensors, read), decoder.report(riders))) if riders else Pending(tensors, read)


def _followed_by(chunks: Report[StepResult], rows: Report[StepResult]) -> Report[StepResult]:
    def read(values: dict[str, list]) -> StepResult:
        first, second = chunks[1](values), rows[1](values)
        first.tokens += second.tokens
        first.finite += second.finite
        first.logprobs += second.logprobs
        return first

    return chunks[0] | rows[0], read


def _attention(space: Workspace, step: Prefill, groups: list[int]) -> dict[str, AttentionStep]:
    chunks = step.chunks
    rows, starts, lengths = [c.row for c in chunks], [c.start for c in chunks], [len(c.tokens) for c in chunks]
    attention = {}
    for index in groups:
        pages = [space.host_tables[index, c.row, : blocks_for(c.start + len(c.tokens))].tolist() for c in chunks]
        is_mutual = space.plan.attention_limits(space.plan.spec.groups[index]).has_mutual
        mutual = [[in_chunk(image, c) for image in c.images] for c in chunks] if is_mutual else []
        layers = space.attention[index].prefill(rows, starts, lengths, pages, mutual)
        is_long = space.device.type == "cuda" and sum(lengths) >= MARKED_TOKENS
        attention[space.plan.spec.groups[index].name] = space.milestones.after_each_layer(layers) if is_long else layers
    return attention


def _sample(space: Workspace, step: Prefill, logits: torch.Tensor) -> dict[str, torch.Tensor]:
    """`logits` has a row for each chunk that ends its prompt."""
    chunks = [chunk for chunk in step.chunks if chunk.samples]
    space.load_masks(step.masks)
    rows, starts, mask_rows = space.upload(
        [chunk.row for chunk in chunks],
        [chunk.start + len(chunk.tokens) - 1 for chunk in chunks],
        step.masks.rows or [-1] * len(chunks),
    )
    tokens, _, finite = space.sampler.sample(logits, rows, starts, None, space.masks, mask_rows)
    space.agree(tokens)
    space.lengths[rows] = starts + 1
    space.tokens[rows] = tokens[:, 0]
    tensors = {"tokens": tokens, "finite_logits": finite}
    if step.top_logprobs is not None:
        tensors |= logprob_tensors("logprobs", top_logprobs(logits, tokens[:, 0], step.top_logprobs))
    return tensors


def _score(space: Workspace, hidden: torch.Tensor, targets: list[int], top: int) -> list[torch.Tensor]:
    pieces = zip(hidden[: len(targets)].split(SCORED_ROWS), space.upload(targets)[0].split(SCORED_ROWS), strict=True)
    scores = [top_logprobs(space.model.logits(rows), wanted, top) for rows, wanted in pieces]
    return [torch.cat(column) for column in zip(*scores, strict=True)]


def _fill_draft_pages(
    space: Workspace,
    group: int,
    step: Prefill,
    tokens: torch.Tensor,
    hidden: torch.Tensor,
    batch: Batch,
    firsts: list[int],
) -> None:
    """MTP entry j is made from hidden state j - 1 and token j, so a block depends on no token after it."""
    assert space.model.mtp is not None
    rows, first, last = space.upload([c.row for c in step.chunks], firsts[:-1], [n - 1 for n in firsts[1:]])
    previous = hidden.roll(1, 0)
    previous[first] = space.hidden[rows]
    space.model.mtp.write_kv(tokens, previous, batch)
    space.hidden[rows] = hidden[last]
    block_ends = [
        (space.host_tables[group, chunk.row, block], offset + (block + 1) * BLOCK_TOKENS - 1 - chunk.start)
        for chunk, offset in zip(step.chunks, firsts, strict=False)
        for block in range(chunk.start // BLOCK_TOKENS, (chunk.start + len(chunk.tokens)) // BLOCK_TOKENS)
    ]
    if block_ends:
        pages, ends = space.upload(*np.array(block_ends).T)
        space.storage[group]["hidden"][pages] = hidden[ends, None]
