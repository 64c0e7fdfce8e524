"""Draft, verify and accept, for a batch of running sequences. On a GPU these replay as CUDA graphs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from inferd.engine.commands import Decode, Masks, StepResult
from inferd.engine.execution.graphs import GraphPool
from inferd.engine.execution.mixed import mix, rows_of
from inferd.engine.execution.results import Pending, Report, logprob_tensors, read_logprobs
from inferd.engine.execution.workspace import Workspace, aligned_length
from inferd.models.batch import Batch, Trunk
from inferd.models.cache_groups import BLOCK_TOKENS
from inferd_kernels.sampling import top_logprobs

TrunkOf = Callable[[torch.Tensor, Batch], Trunk]
"""`Model.trunk`, or something that stands in for it."""
_Stage = Callable[[int, int], None]


class _Pass(NamedTuple):
    """What a forward pass leaves for acceptance."""

    starts: torch.Tensor
    tokens: torch.Tensor
    hidden: torch.Tensor
    batch: Batch


class Decoder:
    """The stages read and write only fixed buffers, and take the batch's size and its number of drafts."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        limits, device = space.plan.limits, space.device
        # Rows, state slots, snapshot slots and mask rows.
        self._inputs = torch.zeros(4, aligned_length(limits.max_decode_tokens), dtype=torch.int32, device=device)
        self._drafts = torch.zeros(limits.max_decode_tokens, dtype=torch.int32, device=device)
        self._outputs = torch.zeros(limits.max_decode_tokens + 2 * limits.max_seqs, dtype=torch.int32, device=device)
        self._logits = space.model.logits(space.hidden[:1]).new_empty(
            limits.max_decode_tokens, space.plan.spec.vocab_size
        )
        self._counting = torch.arange(limits.max_decode_tokens, dtype=torch.int32, device=device)
        self._passes: dict[int, _Pass] = {}
        self._graphs: dict[tuple[_Stage, int], torch.cuda.CUDAGraph] = {}

    def warm_up(self, size: int, pool: GraphPool | None) -> None:
        """Runs a batch of padding, and captures it if there is a memory pool for graphs."""
        drafts = self._space.plan.limits.drafts_for(size)
        self.clear()
        stages = [self._draft, self._verify, self._accept][0 if drafts else 1 :]
        for stage in stages:
            stage(size, drafts)
        if pool is not None:
            for stage in stages:
                with pool.capture() as self._graphs[stage, size]:
                    stage(size, drafts)

    def clear(self) -> None:
        """Makes every row padding."""
        self._inputs[:3] = 0
        self._inputs[3] = -1

    def size_of(self, step: Decode) -> int:
        return step.size if self._space.device.type == "cuda" else len(step.rows)

    def draft(self, step: Decode) -> torch.Tensor:
        """Starts a step. Returns the buffer [rows, drafts] from which `verify` takes its drafts."""
        self._space.edit_tables(step)
        inputs = np.zeros(self._inputs.shape, np.int32)
        inputs[:3, : len(step.rows)] = step.rows, step.state_slots, step.snapshot_slots
        inputs[3] = -1
        self._inputs.copy_(self._space.staged(inputs), non_blocking=True)
        if step.drafts:
            self._run(self._draft, step)
        return self._drafts_of(len(step.rows), step.drafts)

    def verify(self, step: Decode) -> None:
        self._run(self._verify, step)

    def accept(self, step: Decode, masks: Masks) -> Pending[StepResult]:
        if masks.bits:
            self._space.load_masks(masks)
            self._inputs[3, : len(masks.rows)].copy_(self._space.staged(np.array(masks.rows)), non_blocking=True)
        self._run(self._accept, step)
        return Pending(*self.report(step))

    def forward_with(
        self, trunk_of: TrunkOf, size: int, drafts: int, tokens: torch.Tensor, batch: Batch, ends: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A forward pass over chunks of prompts: their hidden states, and the logits of the rows `ends` among them.

        With `ends` None nobody needs the hidden states, and the result of `Model.fill_cache` stands in for them. Unless
        `size` is 0, it follows `draft`, and that batch is verified and accepted in the same pass. It may be captured.
        """
        model, count = self._space.model, len(tokens)
        if not size:
            hidden = (model.fill_cache if ends is None else model.top)(trunk_of(tokens, batch), batch)
            return hidden, model.logits(hidden[ends]) if ends is not None and len(ends) else hidden[:0]
        starts, own_tokens, own_batch = self._to_verify(size, drafts)
        both = mix(batch, own_batch)
        trunk = trunk_of(torch.cat([tokens, own_tokens]), both)
        if ends is None:
            hidden = model.fill_cache(rows_of(trunk, slice(count)), batch)
            scored = own_hidden = model.top(rows_of(trunk, slice(count, None)), own_batch)
        else:
            hidden, own_hidden = model.top(trunk, both).split_with_sizes([count, len(own_tokens)])
            scored = torch.cat([own_hidden, hidden[ends]])
        logits = model.logits(scored)
        self._logits[: len(own_tokens)] = logits[: len(own_tokens)]
        self._accept_pass(size, drafts, _Pass(starts, own_tokens, own_hidden.view(size, drafts + 1, -1), own_batch))
        return hidden, logits[len(own_tokens) :].clone()

    def report(self, step: Decode) -> Report[StepResult]:
        """Of the step that was last accepted."""
        count, width = len(step.rows), step.drafts + 1
        tensors = {"rows": self._outputs_of(count, width)}
        if step.top_logprobs is not None:
            scores = top_logprobs(self._logits[: count * width], tensors["rows"][:, 2:].flatten(), step.top_logprobs)
            tensors |= logprob_tensors("row_logprobs", scores)

        def read(values: dict[str, list]) -> StepResult:
            logprobs = read_logprobs("row_logprobs", values)
            return StepResult(
                [tokens[:accepted] for _, accepted, *tokens in values["rows"]],
                [bool(row[0]) for row in values["rows"]],
                [logprobs[first : first + width] for first in range(0, count * width, width)],
            )

        return tensors, read

    def _run(self, stage: _Stage, step: Decode) -> None:
        size = self.size_of(step)
        if graph := self._graphs.get((stage, size)):
            graph.replay()
        else:
            stage(size, step.drafts)

    def _drafts_of(self, size: int, drafts: int) -> torch.Tensor:
        return self._drafts[: size * drafts].view(size, drafts)

    def _outputs_of(self, size: int, width: int) -> torch.Tensor:
        """For each row: whether it was finite, how many tokens it accepted, and the tokens."""
        return self._outputs[: size * (width + 2)].view(size, width + 2)

    def _draft(self, size: int, drafts: int) -> None:
        space, rows = self._space, self._inputs[0, :size]
        assert space.model.mtp is not None and space.drafts_group is not None
        name, attention = space.plan.spec.groups[space.drafts_group].name, space.attention[space.drafts_group]
        starts, token, hidden = space.lengths[rows], space.tokens[rows], space.hidden[rows]
        for index in range(drafts):
            positions = starts + index
            # Entry 0 has no hidden state before it.
            step = attention.decode(rows, positions, 1, first_key=1)
            batch = Batch(space.rope_positions(rows, positions), {name: step})
            hidden = space.model.mtp.forward(token, hidden, batch)
            token = space.model.vocabulary.likeliest(hidden)
            self._drafts_of(size, drafts)[:, index] = token

    def _to_verify(self, size: int, drafts: int) -> tuple[torch.Tensor, torch.Tensor, Batch]:
        """Each row's start, and a forward pass's tokens and batch."""
        space, width = self._space, drafts + 1
        rows, state_slots, snapshot_slots = self._inputs[:3, :size]
        starts, tokens = space.lengths[rows], space.tokens[rows]
        positions = space.rope_positions(rows, starts)
        if drafts:
            tokens = torch.cat([tokens[:, None], self._drafts_of(size, drafts)], 1).flatten()
            positions = (positions[:, None] + self._counting[:width]).flatten()
        groups = space.plan.spec.groups
        attention = {groups[index].name: paged.decode(rows, starts, width) for index, paged in space.attention.items()}
        gdn = space.gdn.decode(state_slots, starts, width, snapshot_slots) if space.gdn else None
        return starts, tokens, Batch(positions, attention, gdn)

    def _verify(self, size: int, drafts: int) -> None:
        model, (starts, tokens, batch) = self._space.model, self._to_verify(size, drafts)
        hidden = model.forward(tokens, batch)
        self._logits[: len(tokens)] = model.logits(hidden)
        self._passes[size] = _Pass(starts, tokens, hidden.view(size, drafts + 1, -1), batch)

    def _accept(self, size: int, drafts: int) -> None:
        self._accept_pass(size, drafts, self._passes[size])

    def _accept_pass(self, size: int, drafts: int, done: _Pass) -> None:
        space, width = self._space, drafts + 1
        rows, starts = self._inputs[0, :size], done.starts
        logits, mask_rows = self._logits[: size * width], self._inputs[3, : size * width]
        drafted = self._drafts_of(size, drafts) if drafts else None
        sampled, accepted, finite = space.sampler.sample(logits, rows, starts, drafted, space.masks, mask_rows)
        space.agree(sampled, accepted)
        if done.batch.gdn:
            done.batch.gdn.commit(accepted)

        torch.cat([finite.int()[:, None], accepted[:, None], sampled], 1, out=self._outputs_of(size, width))
        space.lengths[rows] = (starts + accepted) * (rows != 0)
        space.tokens[rows] = sampled[self._counting[:size], accepted - 1] if drafts else sampled[:, 0]
        if space.drafts_group is not None:
            self._follow_target(space.drafts_group, rows, accepted, done)

    def _follow_target(self, group: int, rows: torch.Tensor, accepted: torch.Tensor, done: _Pass) -> None:
        """Rewrites the MTP entries from the target's true hidden states. Those of rejected drafts lie past the end."""
        space, each = self._space, self._counting[: len(rows)]
        starts, tokens, hidden, batch = done
        assert space.model.mtp is not None
        previous = torch.cat([space.hidden[rows, None], hidden[:, :-1]], 1)
        space.model.mtp.write_kv(tokens, previous.flatten(0, 1), batch)
        space.hidden[rows] = hidden[each, accepted - 1]
        block_end = BLOCK_TOKENS - 1 - starts % BLOCK_TOKENS
        pages = space.tables[group, rows, starts // BLOCK_TOKENS] * (block_end < accepted)
        space.storage[group]["hidden"][pages] = hidden[each, block_end.clamp(max=hidden.shape[1] - 1), None]
