"""The scheduler's side: it answers vLLM's questions about single objects from one lookup for each request."""

import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import LookupResult, OffloadKey, ReqContext
from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvd.client import TIER_NAMES, Columns, Index, tenant_label
from kvd.engines.vllm.events import MEDIA, Announcer
from kvd.engines.vllm.prompt import Prompt, Shape
from kvd.engines.vllm.retention import Retention

STEP_PATIENCE_S = 0.01
"""How long one step waits for all its lookups. A request whose answer comes later is taken up in a later step."""
_SOURCES = {"ram": CacheHitSource.HOST, "disk": CacheHitSource.DISK, "remote": CacheHitSource.EXTERNAL_UNSPECIFIED}


@dataclass
class Objects(base.LoadStoreSpec):
    """What a job copies."""

    columns: list[Columns]
    tenant: int


@dataclass(eq=False)
class _Request:
    request: Any
    prompt: Prompt
    tenant: int
    held_tokens: int = 0
    counted: bool = False
    prefetched: bool = False
    finished: bool = False
    jobs: int = 0
    retains: dict[str, float] = field(default_factory=dict)


class Manager(base.OffloadingManager):
    """It holds nothing in kvd. An object that is evicted between the lookup and the load costs a recompute."""

    def __init__(
        self, group_ids: Sequence[int], open_index: Callable[[str, bool], tuple[Index, Shape]], announces: bool
    ) -> None:
        self._announces = announces
        self._open_index = open_index
        self._groups = {group_id: number for number, group_id in enumerate(group_ids)}
        self._requests: dict[str, _Request] = {}
        self._storing: set[OffloadKey] = set()
        self._unloaded: dict[str, Collection[OffloadKey]] = {}  # hits of this step that vLLM has no pages for yet
        self._patience_s = STEP_PATIENCE_S
        self._private_salt = secrets.token_bytes(16)
        self._was_reset = False

    def connect(self, namespace: str, tails: bool) -> None:
        """Before the first request, once the workers have named their namespace."""
        self._index, self._shape = self._open_index(namespace, tails)
        self._retention = Retention(self._index)
        self._announcer = Announcer(self._index) if self._announces else None

    # The connector passes on what vLLM does not tell a manager.

    def add(self, request: Any) -> None:
        tenant = tenant_label(request.cache_salt or "")
        self._requests[request.request_id] = _Request(request, self._new_prompt(request), tenant)

    def considered(self, request_id: str, held_tokens: int) -> None:
        self._requests[request_id].held_tokens = held_tokens

    def admitted(self, request_id: str, loaded_tokens: int) -> None:
        state = self._requests[request_id]
        if not state.counted:
            state.counted = True
            state.prompt.count(state.request.num_tokens, state.held_tokens, state.held_tokens + loaded_tokens)

    # vLLM's interface.

    def on_new_request(self, req_context: ReqContext) -> base.RequestOffloadingContext:
        if req_context.kv_hints and (state := self._requests.get(req_context.req_id)):
            actions = parse_cpu_actions(req_context.kv_hints, req_context.session_id)
            state.retains = actions.retains
            for lease in (*actions.releases, *actions.invalidations):
                self._retention.release((state.tenant, lease))
        return base.RequestOffloadingContext()

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        prompt = self._requests[req_context.req_id].prompt
        if (name := self._name(prompt, key)) is None:
            return LookupResult.MISS
        start_s = time.monotonic()
        tier = prompt.tier(*name, self._patience_s)
        self._patience_s = max(0.0, self._patience_s - (time.monotonic() - start_s))
        if tier is None:
            return LookupResult.RETRY
        if not tier or not req_context.load_tier_filter.allows(*MEDIA[TIER_NAMES[tier]]):
            return LookupResult.MISS
        if self._announcer:
            self._announcer.follow(prompt.name(*name), key)
            self._announcer.settle(prompt.name(*name), TIER_NAMES[tier])
        return LookupResult.HIT

    def commit_hits(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Mapping[OffloadKey, CacheHitSource] | None:
        prompt = self._requests[req_context.req_id].prompt
        tiers = [prompt.known_tier(*name) for name in self._names(prompt, keys)]
        if not keys or not all(tiers):
            return None
        self._unloaded[req_context.req_id] = [key for key, tier in zip(keys, tiers, strict=True) if tier > 1]
        return {key: _SOURCES[TIER_NAMES[tier]] for key, tier in zip(keys, tiers, strict=True)}

    def prepare_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> Objects:
        self._unloaded.pop(req_context.req_id, None)
        return self._begin_job(self._requests[req_context.req_id], keys)

    def prepare_store(
        self, keys: Collection[OffloadKey], req_context: ReqContext, *, trigger: base.StoreTrigger, drain: bool = False
    ) -> base.PrepareStoreOutput:
        state = self._requests[req_context.req_id]
        new = [
            key
            for key in (keys if self._index.attached else ())
            if key not in self._storing and (name := self._name(state.prompt, key))
            if not state.prompt.known_tier(*name)
        ]
        self._storing.update(new)
        if self._announcer:
            for key, name in zip(new, self._names(state.prompt, new), strict=True):
                self._announcer.follow(state.prompt.name(*name), key)
        return base.PrepareStoreOutput(new, self._begin_job(state, new) if new else Objects([], state.tenant), [])

    def on_request_finished(self, req_context: ReqContext) -> None:
        if state := self._requests.get(req_context.req_id):
            state.finished = True
            self._forget_if_over(state)

    def on_schedule_end(self, context: base.ScheduleEndContext) -> bool:
        for request_id in self._requests.keys() & context.preempted_req_ids:
            self._requests[request_id].prompt.distrust()
        for request_id, keys in self._unloaded.items():
            if keys and (state := self._requests.get(request_id)) and not state.prefetched:
                state.prefetched, objects = True, state.prompt.columns(self._names(state.prompt, keys))
                self._index.prefetch({columns.group: columns.keys for columns in objects})
        self._unloaded.clear()
        self._patience_s = STEP_PATIENCE_S
        return False

    def on_step_end(self, context: base.StepEndContext) -> base.StepResult:
        for transfer in context.transfers:
            state = self._requests[transfer.req_context.req_id]
            state.jobs -= 1
            if transfer.trigger is not None:
                self._storing.difference_update(transfer.keys)
                for name in self._names(state.prompt, transfer.keys):
                    if transfer.success:
                        state.prompt.stored(*name)
                    if self._announcer:
                        self._announcer.settle(state.prompt.name(*name), "ram" if transfer.success else "none")
            elif not transfer.success:
                state.prompt.distrust()  # so that the recomputed objects are stored again
            self._forget_if_over(state)
        return base.StepResult(events=self._announcer.take() if self._announcer else [])

    def reset_cache(self) -> None:
        """vLLM's weights may have changed in memory, so from now on it shares no keys with its past or with others."""
        self._private_salt, self._was_reset = secrets.token_bytes(16), True
        self._storing.clear()
        if self._announcer:
            self._announcer.clear()
        self._requests = {name: state for name, state in self._requests.items() if not state.finished}
        for state in self._requests.values():
            state.prompt, state.jobs = self._new_prompt(state.request), 0

    def shutdown(self) -> None:
        if hasattr(self, "_index"):  # vLLM may have failed to start
            self._index.close()

    def _new_prompt(self, request: Any) -> Prompt:
        # vLLM's hashes name a LoRA adapter by its path, where a later run may find another.
        salt = self._private_salt if self._was_reset or request.lora_request else b""
        return Prompt(self._index, self._shape, request.block_hashes, salt)

    def _name(self, prompt: Prompt, key: OffloadKey) -> tuple[int, int] | None:
        place = prompt.place(base.get_offload_block_hash(key))
        return None if place is None else (self._groups[base.get_offload_group_idx(key)], place)

    def _names(self, prompt: Prompt, keys: Collection[OffloadKey]) -> list[tuple[int, int]]:
        return [name for key in keys if (name := self._name(prompt, key))]

    def _begin_job(self, state: _Request, keys: Collection[OffloadKey]) -> Objects:
        state.jobs += 1
        return Objects(state.prompt.columns(self._names(state.prompt, keys)), state.tenant)

    def _forget_if_over(self, state: _Request) -> None:
        if state.finished and not state.jobs:
            del self._requests[state.request.request_id]
            for lease, duration_s in state.retains.items():
                self._retention.retain((state.tenant, lease), state.prompt.tips(), duration_s)
