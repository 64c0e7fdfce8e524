"""What vLLM imports: its offloading connector with kvd as the tier. vLLM makes one in its scheduler and each worker."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import vllm

from kvd.engines.vllm import check_version

check_version(vllm.__version__)  # before the imports that another version would fail at

# ruff: noqa: E402
from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_offload import base

from kvd.client import Client, GroupRule, Index, KvdError
from kvd.engines.vllm import identity
from kvd.engines.vllm.manager import Manager, Objects
from kvd.engines.vllm.prompt import Shape
from kvd.engines.vllm.worker import Worker, cache_groups

_ATTACH_S = 1.0
_log = init_logger("vllm.kvd")
_configs: contextvars.ContextVar[tuple[Any, Any]] = contextvars.ContextVar("configs")
"""vLLM's whole settings and its cache's, while a connector makes its spec, which vLLM shows too little of them."""


@dataclass
class Namespace(KVConnectorHandshakeMetadata):
    """From the workers to the scheduler."""

    name: str


class OffloadingConnector(offloading_connector.OffloadingConnector):
    """Tells the spec what vLLM does not. It keeps the name, by which vLLM knows a connector that only offloads."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        _check_settings(vllm_config)
        token = _configs.set((vllm_config, kv_cache_config))
        try:
            super().__init__(vllm_config, role, kv_cache_config)
        finally:
            _configs.reset(token)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.connector_worker.spec.identify(kv_caches)
        super().register_kv_caches(kv_caches)

    def get_handshake_metadata(self) -> Namespace:
        return Namespace(self.connector_worker.spec.namespace)

    def set_xfer_handshake_metadata(self, metadata: dict[int, Namespace]) -> None:
        if len({one.name for one in metadata.values()}) > 1:
            raise KvdError("vLLM's ranks differ in their weights or settings, so they cannot share kvd's objects")
        self.scheduler.manager.connect(metadata[0].name, self.scheduler.config.supports_partial_tail)

    def on_new_request(self, request: Any) -> None:
        self.scheduler.manager.add(request)
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        self.scheduler.manager.considered(request.request_id, num_computed_tokens)
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.manager.admitted(request.request_id, num_external_tokens)
        super().update_state_after_alloc(request, blocks, num_external_tokens)


def _check_settings(config: Any) -> None:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    if transfer.kv_load_failure_policy != "recompute":
        raise KvdError("kvd needs kv_load_failure_policy=recompute, or a damaged object would fail its request")
    if transfer.kv_connector_extra_config.get("sync_load_budget_bytes"):
        raise KvdError("kvd cannot take sync_load_budget_bytes, with which a failed load would end vLLM")
    if parallel.pipeline_parallel_size > 1 or parallel.local_world_size < parallel.world_size:
        raise KvdError("kvd serves a vLLM whose ranks share one machine, and no pipeline parallelism")


class KvdSpec(base.OffloadingSpec):
    extra_config_keys = base.OffloadingSpec.extra_config_keys | {"kvd_dir"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if _configs.get(None) is None or not isinstance(self.extra_config.get("kvd_dir"), str):
            raise KvdError("KvdSpec needs the whole --kv-transfer-config that `kvd flags vllm` prints")
        self._vllm_config, self._cache_config = _configs.get()
        self._directory = self.extra_config["kvd_dir"]
        self._run = f"{config.engine_id} {self._vllm_config.instance_id}"
        self._model = str(self._vllm_config.model_config.served_model_name)
        self._rules = [self._rule(group) for group in config.groups]

    def identify(self, pages: dict[str, Any]) -> None:
        self.namespace = identity.namespace(self._vllm_config, self._cache_config, pages, self._run)

    def get_manager(self) -> Manager:
        group_ids = [group.group_id for group in self.config.groups]
        return Manager(group_ids, self._open_index, announces=self.config.enable_kv_cache_events)

    def get_worker(self, kv_caches: base.CanonicalKVCaches) -> "_OffloadingWorker":
        parallel = self.config.parallel
        rank = parallel.rank % parallel.world_size
        groups = cache_groups(kv_caches, self._rules, self.blocks_per_chunk, rank, parallel.world_size)
        client = Client(self._directory, self.namespace, groups, model=self._model, team=self._run)
        client.wait_attached(_ATTACH_S)
        return _OffloadingWorker(Worker(client, groups))

    def _open_index(self, namespace: str, tails: bool) -> tuple[Index, Shape]:
        index = Index(self._directory, namespace, self._rules, model=self._model, team=self._run)
        if index.wait_attached(_ATTACH_S):
            _log.info("Using kvd in %s, with the namespace %s", self._directory, namespace)
        else:
            _log.warning("No kvd answers in %s. Prompts are recomputed until one does.", self._directory)
        return index, Shape(self._rules, self.tokens_per_hash, tails)

    def _rule(self, group: Any) -> GroupRule:
        name, tokens = f"group-{group.group_id}", group.tokens_per_block * self.blocks_per_chunk
        if is_mamba_group(self._cache_config.kv_cache_groups[group.group_id]):
            return GroupRule(name, "state", 0, tokens)
        window = group.sliding_window_size_in_chunks or 0
        return GroupRule(name, "window" if window else "paged", window, tokens)


def _submitted(submit: Callable[..., None], *job: Any) -> bool:
    """An exception would end vLLM, while a job that is refused costs a recompute."""
    try:
        submit(*job)
    except (ValueError, KeyError) as error:
        _log.error("vLLM's pages do not fit kvd's objects: %r", error)
        return False
    return True


class _OffloadingWorker(base.OffloadingWorker):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def submit_store(self, job_id: int, device_ptrs: base.DevicePointers, dst_spec: Objects) -> bool:
        return _submitted(self._worker.store, job_id, dst_spec.columns, device_ptrs, dst_spec.tenant)

    def submit_load(
        self, job_id: int, src_spec: Objects, device_ptrs: base.DevicePointers, expedited: bool = False
    ) -> bool:
        return _submitted(self._worker.load, job_id, src_spec.columns, device_ptrs)

    def get_finished(self) -> list[base.TransferResult]:
        return [base.TransferResult(*finished) for finished in self._worker.finished()]

    def wait(self, job_ids: set[int]) -> None:
        self._worker.wait(job_ids)

    def make_compute_wait(self, job_ids: set[int]) -> None:
        self._worker.make_compute_wait(job_ids)

    def shutdown(self) -> None:
        self._worker.close()
