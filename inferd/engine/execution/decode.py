"""Draft, verify and accept, for a batch of running sequences. On a GPU these replay as CUDA graphs."""

from collections.abc import Callable

import numpy as np
import torch

from inferd.engine.commands import Decode, StepResult
from inferd.engine.execution.results import Pending, logprob_tensors, read_logprobs
from inferd.engine.execution.workspace import Workspace, aligned_length
from inferd.models.batch import Batch
from inferd.models.cache_groups import BLOCK_TOKENS
from inferd_kernels.sampling import top_logprobs

_Stage = Callable[[int, int], None]


class Decoder:
    """The stages read and write only fixed buffers, and take the batch's size and its number of drafts."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        limits, device = space.plan.limits, space.device
        # Rows, state slots, snapshot slots and mask rows.
        self._inputs = torch.zeros(4, aligned_length(limits.max_decode_tokens), dtype=torch.int32, device=device)
        self._drafts = torch.zeros(limits.max_decode_tokens, dtype=torch.int32, device=device)
        self._outputs = torch.zeros(limits.max_decode_tokens + 2 * limits.max_seqs, dtype=torch.int32, device=device)
        self._logits = torch.empty(limits.max_decode_tokens, space.plan.spec.vocab_size, device=device)
        self._counting = torch.arange(limits.max_decode_tokens, dtype=torch.int32, device=device)
        self._graphs: dict[tuple[_Stage, int], torch.cuda.CUDAGraph] = {}

    def warm_up(self, size: int, pool: tuple[int, int] | None) -> None:
        """Runs a batch of padding, and captures it if there is a memory pool for graphs."""
        drafts = self._space.plan.limits.drafts_for(size)
        self._inputs[:3] = 0
        self._inputs[3] = -1
        for stage in [self._draft, self._verify] if drafts else [self._verify]:
            stage(size, drafts)
            if pool is not None:
                graph = self._graphs[stage, size] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")  # kvd's client has a thread of its own.
                stage(size, drafts)
                graph.capture_end()

    def draft(self, step: Decode) -> torch.Tensor:
        """Returns the buffer [rows, drafts] from which `verify` takes its drafts."""
        self._space.edit_tables(step)
        size = self._upload(step)
        if step.drafts:
            self._run(self._draft, size, step.drafts)
        return self._drafts_of(len(step.rows), step.drafts)

    def verify(self, step: Decode) -> Pending:
        if step.drafted:
            self._upload(step)
        self._space.load_masks(step)
        count, width = len(step.rows), step.drafts + 1
        self._run(self._verify, self._padded(count), step.drafts)
        tensors = {"rows": self._outputs_of(count, width)}
        if step.top_logprobs is not None:
            scores = top_logprobs(self._logits[: count * width], tensors["rows"][:, 2:].flatten(), step.top_logprobs)
            tensors |= logprob_tensors("logprobs", scores)

        def read(values: dict[str, list]) -> StepResult:
            logprobs = read_logprobs("logprobs", values)
            return StepResult(
                [tokens[:accepted] for _, accepted, *tokens in values["rows"]],
                [bool(row[0]) for row in values["rows"]],
                [logprobs[first : first + width] for first in range(0, len(logprobs), width)],
            )

        return Pending(tensors, read)

    def _padded(self, count: int) -> int:
        return self._space.plan.limits.batch_size_for(count) if self._space.device.type == "cuda" else count

    def _upload(self, step: Decode) -> int:
        inputs = np.zeros(self._inputs.shape, np.int32)
        inputs[:3, : len(step.rows)] = step.rows, step.state_slots, step.snapshot_slots
        inputs[3] = -1
        inputs[3, : len(step.mask_rows)] = step.mask_rows
        self._inputs.copy_(self._space.staged(inputs), non_blocking=True)
        return self._padded(len(step.rows))

    def _run(self, stage: _Stage, size: int, drafts: int) -> None:
        if graph := self._graphs.get((stage, size)):
            graph.replay()
        else:
            stage(size, drafts)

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
            batch = Batch(positions, {name: attention.decode(rows, positions, 1, first_key=1)}, None)
            hidden = space.model.mtp.forward(token, hidden, batch)
            token = space.model.logits(hidden).argmax(-1).int()
            space.agree(token)
            self._drafts_of(size, drafts)[:, index] = token

    def _verify(self, size: int, drafts: int) -> None:
        space, width = self._space, drafts + 1
        rows, state_slots, snapshot_slots = self._inputs[:3, :size]
        starts, tokens = space.lengths[rows], space.tokens[rows]
        positions, drafted = starts, None
        if drafts:
            drafted = self._drafts_of(size, drafts)
            tokens = torch.cat([tokens[:, None], drafted], 1).flatten()
            positions = (starts[:, None] + self._counting[:width]).flatten()
        groups = space.plan.spec.groups
        attention = {groups[index].name: paged.decode(rows, starts, width) for index, paged in space.attention.items()}
        gdn = space.gdn.decode(state_slots, starts, width, snapshot_slots) if space.gdn else None
        batch = Batch(positions, attention, gdn)

        hidden = space.model.forward(tokens, batch)
        logits = space.model.logits(hidden)
        self._logits[: size * width] = logits
        mask_rows = self._inputs[3, : size * width]
        sampled, accepted, finite = space.sampler.sample(logits, rows, starts, drafted, space.masks, mask_rows)
        space.agree(sampled, accepted)
        if gdn:
            gdn.commit(accepted)

        torch.cat([finite.int()[:, None], accepted[:, None], sampled], 1, out=self._outputs_of(size, width))
        space.lengths[rows] = (starts + accepted) * (rows != 0)
        space.tokens[rows] = sampled[self._counting[:size], accepted - 1] if drafts else sampled[:, 0]
        if space.drafts_group is not None:
            self._follow_target(space.drafts_group, rows, starts, accepted, tokens, hidden.view(size, width, -1), batch)

    def _follow_target(
        self,
        group: int,
        rows: torch.Tensor,
        starts: torch.Tensor,
        accepted: torch.Tensor,
        tokens: torch.Tensor,
        hidden: torch.Tensor,
        batch: Batch,
    ) -> None:
        """Rewrites the MTP entries from the target's true hidden states. Those of rejected drafts lie past the end."""
        space, each = self._space, self._counting[: len(rows)]
        assert space.model.mtp is not None
        previous = torch.cat([space.hidden[rows, None], hidden[:, :-1]], 1)
        space.model.mtp.write_kv(tokens, previous.flatten(0, 1), batch)
        space.hidden[rows] = hidden[each, accepted - 1]
        block_end = BLOCK_TOKENS - 1 - starts % BLOCK_TOKENS
        pages = space.tables[group, rows, starts // BLOCK_TOKENS] * (block_end < accepted)
        space.storage[group]["hidden"][pages] = hidden[each, block_end.clamp(max=hidden.shape[1] - 1), None]
