"""Divides a device's memory, from the config alone."""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch

from inferd.config import EngineConfig
from inferd.engine.execution.place import Place, usable_bytes
from inferd.engine.execution.storage import Layout
from inferd.engine.limits import SCORED_ROWS, STEPS_IN_FLIGHT, VERIFIED_TOKENS, Limits
from inferd.errors import StartupError
from inferd.models.cache_groups import BLOCK_TOKENS, AttentionGroup, CacheGroup, blocks_for
from inferd.models.loading import ModelSource, ModelSpec, open_model
from inferd.models.vision.tower import TowerConfig
from inferd_kernels.attention import AttentionLimits, PagedAttention
from inferd_kernels.gdn import GatedDeltaNet
from inferd_kernels.sampling import Sampler
from kvd.sizes import format_size

RUNTIME_BYTES = 1 << 30
"""The CUDA context, libraries' workspaces, kvd's staging buffers and the graphs themselves."""
_DEFAULT_BATCHED_TOKENS = {"cuda": 8192 + 256, "cpu": 2048}
"""On a GPU, a long prompt's chunk and the default number of sequences decoding beside it."""
_DEFAULT_GPU_BYTES = 81_559 << 20
_TYPICAL_TOKENS = 4096
"""When memory is short, it is split between pages and states as if sequences were this long."""
_MIN_WINDOW_CHUNK_BLOCKS = 4
_MAX_UNITS = 1 << 18
_MULTIPLIES_A_LAUNCH = 3e10
"""What an H200 multiplies while Python launches one matmul and the small kernels around it."""
_LAYER_GRAPH_BYTES = 300 << 10
"""What the driver keeps for one layer of one size in pieces."""
_PIECEWISE_SHARE = 0.01
"""Of the usable memory, for the activations of graphs in pieces. Cards with less memory also need them less."""


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    layout: Layout
    limits: Limits
    units: list[int]
    """Pages or slots, for each group."""
    fixed: dict[str, int]
    """Bytes that are not cache, by use."""
    notes: list[str]
    tower: TowerConfig | None
    why_no_images: str = ""

    def attention_limits(self, group: CacheGroup) -> AttentionLimits:
        return _attention_limits(self.limits, group)

    def table(self) -> str:
        rows = [(use, size, "") for use, size in self.fixed.items()]
        for group, units in zip(self.spec.groups, self.units, strict=True):
            holds = f"{units:,} slots" if group.kind == "state" else f"{units * BLOCK_TOKENS:,} tokens"
            rows.append((f"cache: {group.name}", (units + 1) * self.layout.unit_bytes(group), holds))
        rows.append(("total", sum(size for _, size, _ in rows), "on each rank" if self.layout.ranks > 1 else ""))
        lines = [f"  {use:<24}{format_size(size):>12}  {remark}".rstrip() for use, size, remark in rows]

        whole = dataclasses.replace(self.layout, ranks=1)
        per_token = sum(whole.unit_bytes(group) for group in self.spec.groups if not _units_per_seq(group))
        per_snapshot = sum(whole.unit_bytes(group) * _units_per_snapshot(group) for group in self.spec.groups)
        limits = self.limits
        lines.append(f"Cache: {per_token // BLOCK_TOKENS:,} bytes per token and {per_snapshot:,} per snapshot.")
        lines.append(
            f"Limits: {limits.max_model_len:,} tokens of context, {limits.max_seqs} sequence(s), "
            f"{limits.max_batched_tokens:,} tokens in a step."
        )
        images = f"up to {limits.max_image_tokens:,} tokens each" if self.tower else f"none, as {self.why_no_images}"
        lines.append(f"Images: {images}.")
        return "\n".join(["Memory:", *lines, *self.notes])


class _Device(NamedTuple):
    type: str
    usable_bytes: int
    verified_tokens: int
    launch_bound_tokens: int = 0


def describe(config: EngineConfig, gpu_memory_bytes: int | None) -> str:
    if config.device == "cpu":
        if gpu_memory_bytes:
            raise StartupError("--gpu-memory contradicts --device cpu, which plans for this machine's free memory")
        ranks = config.tensor_parallel_size
        usable = usable_bytes(config, Place(size=ranks, local_size=ranks), torch.device("cpu"))
        plan = make_plan(config, open_model(config, "cpu"), "cpu", usable)
        return f"On this machine's CPU, with {format_size(usable * ranks)} available.\n{plan.table()}"
    total = gpu_memory_bytes or _DEFAULT_GPU_BYTES
    plan = make_plan(config, open_model(config, "cuda"), "cuda", int(total * config.gpu_memory_utilization))
    return f"On a GPU with {format_size(total)}, of which {config.gpu_memory_utilization:.0%} is used.\n{plan.table()}"


def make_plan(
    config: EngineConfig,
    source: ModelSource,
    device_type: str,
    usable_bytes: int,
    verified_tokens: int = VERIFIED_TOKENS[-1],
) -> Plan:
    """`usable_bytes` is for everything on one rank. Raises `StartupError` if that is too little for text."""
    device = _Device(device_type, usable_bytes, verified_tokens)
    planner = _plan_longest if config.wants_longest_context and config.max_model_len is None else _plan
    plan = _with_tower_if_it_fits(functools.partial(planner, config, source, device), source)
    if device_type == "cuda" and not config.enforce_eager:
        device = device._replace(launch_bound_tokens=_launch_bound_tokens(source, plan.layout.ranks, usable_bytes))
        with contextlib.suppress(StartupError):  # Graphs in pieces never cost any context.
            faster = planner(config, source, device, plan.tower)
            if faster.limits.max_model_len == plan.limits.max_model_len:
                return dataclasses.replace(faster, why_no_images=plan.why_no_images)
    return plan


def _with_tower_if_it_fits(plan_with: Callable[[TowerConfig | None], Plan], source: ModelSource) -> Plan:
    text = plan_with(None)
    if source.tower is None:
        return dataclasses.replace(text, why_no_images=source.why_no_images)
    with contextlib.suppress(StartupError):
        if 2 * (seeing := plan_with(source.tower)).limits.max_model_len >= text.limits.max_model_len:
            return seeing
    why = (
        f"the vision tower does not fit beside {text.limits.max_model_len:,} tokens of context; it needs a lower "
        "--max-model-len, smaller images (--mm-processor-kwargs), or more memory"
    )
    return dataclasses.replace(text, why_no_images=why)


def _plan(config: EngineConfig, source: ModelSource, device: _Device, tower: TowerConfig | None) -> Plan:
    spec, (device_type, usable_bytes, verified_tokens, launch_bound_tokens) = source.spec, device
    if config.max_model_len is not None and config.max_model_len > spec.max_positions:
        flag = source.stretching_flag(config.max_model_len)
        raise StartupError(
            f"--max-model-len {config.max_model_len} is more than the model's {spec.max_positions} positions"
            + (f". YaRN stretches it, at some cost to short prompts: add {flag}" if flag else "")
        )
    kv_dtype = torch.float8_e4m3fn if config.kv_cache_dtype == "fp8" else spec.dtype
    layout = Layout(spec.dtype, kv_dtype, spec.hidden_size, config.tensor_parallel_size)
    context = config.max_model_len or spec.max_positions
    step_tokens = config.max_num_batched_tokens or _DEFAULT_BATCHED_TOKENS[device_type]
    image_tokens = min(source.image_tokens, tower.most_tokens, context) if tower else 0
    is_mutual = tower is not None and tower.is_mutual
    asked = limits = Limits(
        context,
        config.max_num_seqs,
        max(step_tokens, image_tokens * is_mutual),
        config.num_speculative_tokens,
        image_tokens,
        is_mutual,
        verified_tokens,
        launch_bound_tokens,
    )
    for _ in range(2):  # Fewer sequences need less scratch, which the second pass gives to the cache.
        limits = dataclasses.replace(asked, max_seqs=limits.max_seqs)
        fixed = _fixed_bytes(source, layout, limits, device_type)
        cache_bytes = usable_bytes - sum(fixed.values())
        wanted_bytes = config.kv_cache_memory_bytes
        if device_type == "cpu" and wanted_bytes is None:
            cache_bytes = min(cache_bytes, max(4 << 30, cache_bytes // 4, _least_bytes(spec, layout, limits, config)))
        needed = max(_least_bytes(spec, layout, limits, config), wanted_bytes or 0)
        if needed > min(cache_bytes, wanted_bytes or cache_bytes):
            raise StartupError(_does_not_fit(config, fixed, needed, usable_bytes))
        limits, units = _divide(spec, layout, limits, wanted_bytes or cache_bytes, config.max_model_len is None)

    notes = []
    if limits.max_batched_tokens > step_tokens:
        notes.append(f"A step takes more than {step_tokens:,} tokens, since this model computes an image in one.")
    if limits.max_seqs < asked.max_seqs:
        notes.append(
            f"Running at most {limits.max_seqs} sequence(s) at once: the states of {asked.max_seqs} do not fit."
        )
    if limits.max_model_len < asked.max_model_len:
        notes.append(
            f"The context is limited to {limits.max_model_len:,} of the model's {asked.max_model_len:,} tokens. "
            "A larger --max-model-len takes the memory from other sequences."
        )
    return Plan(spec, layout, limits, units, fixed, notes, tower)


def _plan_longest(config: EngineConfig, source: ModelSource, device: _Device, tower: TowerConfig | None) -> Plan:
    most = source.spec.max_positions

    def plan_for(blocks: int) -> Plan:
        tokens = min(most, blocks * BLOCK_TOKENS)
        shorter = msgspec.structs.replace(config, max_model_len=tokens)
        return _plan(shorter, source, device, tower)

    def is_too_long(blocks: int) -> bool:
        try:
            plan_for(blocks)
        except StartupError:
            return True
        return False

    # When nothing fits, the plan for one block raises with the reason.
    plan = plan_for(max(1, bisect.bisect_left(range(1, blocks_for(most) + 1), True, key=is_too_long)))
    if plan.limits.max_model_len < most:
        plan.notes.append(f"Only {plan.limits.max_model_len:,} of the model's {most:,} tokens of context fit.")
    return plan


def _launch_bound_tokens(source: ModelSource, ranks: int, usable_bytes: int) -> int:
    token_bytes = source.activation_bytes(_TYPICAL_TOKENS, ranks) / _TYPICAL_TOKENS
    affordable = _PIECEWISE_SHARE * usable_bytes / token_bytes
    return int(min(_MULTIPLIES_A_LAUNCH / source.mean_product_weights(ranks), affordable / 2))


def _most_tokens(limits: Limits) -> int:
    return max(limits.max_batched_tokens, limits.max_decode_tokens)


def _attention_limits(limits: Limits, group: CacheGroup) -> AttentionLimits:
    length, is_mutual = limits.max_blocks * BLOCK_TOKENS, limits.has_mutual_images and group.kind == "window"
    return AttentionLimits(limits.max_seqs, _most_tokens(limits), length, limits.max_drafts + 1, is_mutual)


def _fixed_bytes(source: ModelSource, layout: Layout, limits: Limits, device_type: str) -> dict[str, int]:
    spec, tokens = source.spec, _most_tokens(limits)
    scratch = 0
    for group in spec.groups:
        if isinstance(group, AttentionGroup):
            if not group.drafts:
                shape = layout.attention_shape(group)
                scratch += PagedAttention.scratch_bytes(shape, _attention_limits(limits, group), spec.dtype)
        else:
            sizes = (group.layers, tokens, limits.max_drafting_seqs, limits.max_drafts + 1)
            scratch += GatedDeltaNet.scratch_bytes(layout.gdn_shape(group), *sizes, spec.dtype)
    rows = limits.max_seqs + 1
    # Decode keeps a copy of its logits, and graphs keep their activations apart from the others.
    logit_rows = 2 * limits.max_decode_tokens + max(limits.max_seqs, 2 * SCORED_ROWS)
    graph_tokens = limits.max_decode_tokens + max([sum(limits.short_prefill_sizes), *limits.piecewise_sizes])
    fixed = {
        "weights": source.weight_bytes(layout.ranks),
        "activations": source.activation_bytes(tokens, layout.ranks)
        + source.activation_bytes(graph_tokens, layout.ranks),
        "kernel scratch": scratch + 4 * len(spec.groups) * rows * limits.max_blocks,
        "logits and sampling": 4 * logit_rows * spec.vocab_size
        + Sampler.memory_bytes(rows, spec.vocab_size, limits.max_decode_tokens),
    }
    if limits.max_image_tokens:
        weights, transient = source.tower_bytes(limits.max_image_tokens)
        # The tower runs before a step's forward pass, in the same memory. Only the step's embeddings outlast it.
        excess = max(0, transient - source.activation_bytes(tokens, layout.ranks))
        fixed["vision tower"] = weights + excess + tokens * spec.hidden_size * spec.dtype.itemsize
    pieces = len(limits.piecewise_sizes) * sum(group.layers for group in spec.groups)
    return fixed | ({"CUDA runtime": RUNTIME_BYTES + pieces * _LAYER_GRAPH_BYTES} if device_type == "cuda" else {})


def _units_per_snapshot(group: CacheGroup) -> int:
    return 1 if group.kind == "state" else group.window_blocks


def _units_per_seq(group: CacheGroup) -> int:
    """What a running sequence holds however long it is; 0 for the groups that grow with it."""
    return {"state": 1, "window": group.window_blocks + 3}.get(group.kind, 0)


def _least_units(group: CacheGroup, limits: Limits, seqs: int) -> int:
    if group.kind == "state":
        return seqs + seqs // 2 + 2  # The rest hold snapshots.
    if group.kind == "window":
        image_blocks = blocks_for(limits.max_image_tokens) + 1 if limits.has_mutual_images else 0
        return seqs * min(_units_per_seq(group), limits.max_blocks) + max(_MIN_WINDOW_CHUNK_BLOCKS, image_blocks)
    return limits.max_blocks


def _bytes_of(spec: ModelSpec, layout: Layout, units: list[int]) -> int:
    return sum((count + 1) * layout.unit_bytes(group) for group, count in zip(spec.groups, units, strict=True))


def _least_bytes(spec: ModelSpec, layout: Layout, limits: Limits, config: EngineConfig) -> int:
    """For one sequence. A context that the user did not set may shrink."""
    if config.max_model_len is None:
        limits = dataclasses.replace(limits, max_model_len=min(limits.max_model_len, _TYPICAL_TOKENS // 4))
    return _bytes_of(spec, layout, [_least_units(group, limits, 1) for group in spec.groups])


def _divide(
    spec: ModelSpec, layout: Layout, limits: Limits, cache_bytes: int, may_shorten: bool
) -> tuple[Limits, list[int]]:
    groups = spec.groups
    growing = [index for index, group in enumerate(groups) if not _units_per_seq(group)]
    typical_blocks = blocks_for(min(limits.max_model_len, _TYPICAL_TOKENS))
    chunk_blocks = STEPS_IN_FLIGHT * blocks_for(limits.max_batched_tokens)

    def units_for(seqs: int, blocks: int) -> list[int]:
        return [blocks if index in growing else _least_units(g, limits, seqs) for index, g in enumerate(groups)]

    def comfortable(seqs: int) -> bool:
        units = units_for(seqs, max(seqs * typical_blocks, 0 if may_shorten else limits.max_blocks))
        return _bytes_of(spec, layout, units) + min(cache_bytes // 4, chunk_bytes) <= cache_bytes

    chunk_bytes = sum(chunk_blocks * layout.unit_bytes(group) for group in groups if group.kind == "window")
    seqs = limits.max_seqs
    while len(growing) < len(groups) and seqs > 1 and not comfortable(seqs):
        seqs -= 1
    units = units_for(seqs, 0 if may_shorten else limits.max_blocks)

    def add(indices: list[int], most_bytes: int) -> None:
        spare = min(most_bytes, cache_bytes - _bytes_of(spec, layout, units))
        for index in indices:
            units[index] = min(_MAX_UNITS, units[index] + spare // sum(layout.unit_bytes(groups[i]) for i in indices))

    if may_shorten:
        add(
            growing, sum(layout.unit_bytes(groups[index]) for index in growing) * min(typical_blocks, limits.max_blocks)
        )
    add([index for index, group in enumerate(groups) if group.kind == "window"], min(cache_bytes // 4, chunk_bytes))
    # Where pages are plentiful, snapshots get a share too, or those pages could not be resumed from.
    plenty = cache_bytes - _bytes_of(spec, layout, units_for(seqs, 4 * seqs * typical_blocks))
    add([index for index in range(len(groups)) if index not in growing], max(0, plenty // 3))
    add(growing, cache_bytes)

    overhang = limits.max_blocks - blocks_for(limits.max_model_len) if not may_shorten else 1
    room = min((units[index] - overhang) * BLOCK_TOKENS for index in growing)
    return dataclasses.replace(limits, max_seqs=seqs, max_model_len=min(limits.max_model_len, room)), units


def _does_not_fit(config: EngineConfig, fixed: dict[str, int], cache_bytes: int, usable_bytes: int) -> str:
    context = f"--max-model-len {config.max_model_len}" if config.max_model_len else "one short sequence"
    if config.kv_cache_memory_bytes is not None and cache_bytes > config.kv_cache_memory_bytes:
        return (
            f"--kv-cache-memory-bytes gives {format_size(config.kv_cache_memory_bytes)}, "
            f"but {context} needs {format_size(cache_bytes)} ({cache_bytes} bytes)"
        )
    uses = ", ".join(f"{use} {format_size(size)}" for use, size in fixed.items())
    cache = "cache" if config.kv_cache_memory_bytes else f"cache for {context}"
    return (
        f"the model does not fit: it needs {format_size(sum(fixed.values()) + cache_bytes)} ({uses}, {cache} "
        f"{format_size(cache_bytes)}) and {format_size(usable_bytes)} is usable. Try a lower --max-model-len, "
        "--max-num-batched-tokens or --max-num-seqs, a higher --gpu-memory-utilization, --kv-cache-dtype fp8, "
        "--quantization fp8 or --tensor-parallel-size"
    )
