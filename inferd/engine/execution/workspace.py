"""Everything on one rank's device that outlives a step."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.distributed

from inferd.engine.commands import Chunk, Join, Masks, Step
from inferd.engine.execution.milestones import Milestones
from inferd.engine.planning import Plan
from inferd.models.cache_groups import AttentionGroup
from inferd.models.family import Model
from inferd_kernels.attention import PagedAttention
from inferd_kernels.gdn import GatedDeltaNet, GdnSequence
from inferd_kernels.sampling import RowSettings, Sampler


def aligned_length(length: int) -> int:
    """Keeps int32 rows 16-byte aligned. Triton would compile a kernel again for a pointer that is not."""
    return -(-length // 4) * 4


def gdn_sequence(chunk: Chunk) -> GdnSequence:
    return GdnSequence(chunk.start, len(chunk.tokens), chunk.state_source, chunk.state_slot, chunk.snapshots)


class Workspace:
    """A sequence's length, last token and last hidden state live here, so a step needs nothing from the one before."""

    def __init__(
        self, model: Model, plan: Plan, device: torch.device, attention_backend: Literal["auto", "flashinfer", "triton"]
    ) -> None:
        limits, layout, spec = plan.limits, plan.layout, plan.spec
        self.model, self.plan, self.device = model, plan, device
        rows = limits.max_seqs + 1
        self.host_tables = np.zeros((len(spec.groups), rows, limits.max_blocks), np.int32)
        self.tables = torch.zeros(self.host_tables.shape, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self.tokens = torch.zeros(rows, dtype=torch.int32, device=device)
        self.has_rope_grid = bool(plan.tower and plan.tower.rope_sections)
        self._lags = torch.zeros(rows, dtype=torch.int32, device=device)
        self.hidden = torch.zeros(rows, spec.hidden_size, dtype=spec.dtype, device=device)
        self.milestones = Milestones()
        self.sampler = Sampler(rows, spec.vocab_size, device)
        self.masks = torch.zeros(limits.max_decode_tokens, -(-spec.vocab_size // 32), dtype=torch.int32, device=device)

        self.storage = [layout.allocate(*pair, device) for pair in zip(spec.groups, plan.units, strict=True)]
        self.attention: dict[int, PagedAttention] = {}
        self.gdn: GatedDeltaNet | None = None
        self.drafts_group: int | None = None
        for index, (group, tensors) in enumerate(zip(spec.groups, self.storage, strict=True)):
            if isinstance(group, AttentionGroup):
                # The MTP layer never attends during prefill, which is all that the other back ends are for.
                backend = "triton" if group.drafts else attention_backend
                self.attention[index] = PagedAttention(
                    layout.attention_shape(group),
                    plan.attention_limits(group),
                    tensors["kv"],
                    self.tables[index],
                    spec.dtype,
                    backend,
                )
                if group.drafts:
                    self.drafts_group = index
            else:
                self.gdn = GatedDeltaNet(
                    layout.gdn_shape(group),
                    tensors["conv"],
                    tensors["recurrent"],
                    limits.max_drafting_seqs,
                    limits.max_drafts + 1,
                )

    def upload(self, *columns: Sequence[int] | np.ndarray) -> list[torch.Tensor]:
        """Equally long columns, in one copy."""
        length = len(columns[0])
        table = np.zeros((len(columns), aligned_length(length)), np.int32)
        for row, column in zip(table, columns, strict=True):
            row[:length] = column
        return list(self.staged(table).to(self.device, non_blocking=True)[:, :length])

    def staged(self, values: np.ndarray) -> torch.Tensor:
        """A buffer of this step's own. Torch keeps a pinned one from reuse until its copy has run."""
        host = torch.from_numpy(np.array(values, np.int32))
        return host.pin_memory() if self.device.type == "cuda" else host

    def join(self, join: Join) -> None:
        self.host_tables[:, join.row] = 0
        self.tables[:, join.row].zero_()
        if self.has_rope_grid:
            self._lags[join.row].fill_(join.lag)
        sampling = join.sampling
        settings = RowSettings(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=join.seed,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=sampling.logit_bias,
            banned_tokens=join.banned_tokens,
            banned_before=join.banned_before,
        )
        self.sampler.set_row(join.row, settings, join.prompt, join.output)
        if self.drafts_group is not None:
            if join.draft_page:
                self.hidden[join.row] = self.storage[self.drafts_group]["hidden"][join.draft_page, 0]
            else:
                self.hidden[join.row].zero_()

    def rope_positions(self, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Of one token after the prompt for each row, from its place in the cache."""
        return places - self._lags[rows] if self.has_rope_grid else places

    def edit_tables(self, step: Step) -> None:
        if step.table_edits:
            *where, pages = np.fromiter(itertools.chain.from_iterable(step.table_edits), np.int64).reshape(-1, 4).T
            flat = np.ravel_multi_index(tuple(where), self.host_tables.shape)
            self.host_tables.flat[flat] = pages
            where_on_device, pages_on_device = self.upload(flat, pages)
            self.tables.view(-1)[where_on_device] = pages_on_device

    def load_masks(self, masks: Masks) -> None:
        if masks.bits:
            bits = self.staged(np.frombuffer(masks.bits, np.int32))
            self.masks.view(-1)[: len(bits)].copy_(bits, non_blocking=True)

    def agree(self, *tensors: torch.Tensor) -> None:
        """Rank 0's choice of tokens holds for all, even if their processors round differently."""
        if self.plan.layout.ranks > 1:
            for tensor in tensors:
                torch.distributed.broadcast(tensor, 0)
