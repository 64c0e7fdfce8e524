"""The HiCache storage back end. SGLang makes one for each rank, and calls it from its own threads."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sglang
import torch
from sglang.srt.mem_cache import hicache_storage as hicache

from kvd import protocol
from kvd.admin import Admin
from kvd.client import KEY_BYTES, UNLABELLED, Client, Columns, GroupRule, KvdError, Outcome, ResumeRule, root_key
from kvd.engines.sglang import PAGE_TOKENS, check_version

check_version(sglang.__version__)

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view  # noqa: E402
from sglang.srt.runtime_context import get_server_args  # noqa: E402

from kvd.engines.sglang import identity, pools  # noqa: E402

_KV = "kv"
_MIN_PAGE_TOKENS = 16


class KvdStorage(hicache.HiCacheStorage):
    """Each rank has objects of its own, so that ranks on several machines can each use their machine's kvd."""

    requires_rank_local_backup = True

    def __init__(self, config: hicache.HiCacheStorageConfig, _options: object = None) -> None:
        settings, extra = resolving_view(get_server_args()), config.extra_config or {}
        if not isinstance(extra.get("kvd_dir"), str) or not extra.get("interface_v1"):
            raise KvdError("kvd's back end needs the settings that `kvd flags sglang` prints")
        if settings.hicache_storage_backend != "dynamic":
            raise KvdError("kvd cannot join a running SGLang, whose weights may have changed; give it at the start")
        if settings.page_size < _MIN_PAGE_TOKENS:
            raise KvdError(f"kvd needs a --page-size of at least {_MIN_PAGE_TOKENS}; {PAGE_TOKENS} is a good one")
        model = model_config_of(get_server_args())
        self._weights_changed = identity.weight_updates()
        self._directory, self._namespace = Path(extra["kvd_dir"]), identity.namespace(settings, model)
        self._model_name: str = settings.served_model_name or settings.model_path
        self._page_tokens: int = settings.page_size
        self._window_tokens: int | None = model.sliding_window_size
        ranks = [config.tp_rank, config.pp_rank, config.attn_cp_rank]
        sizes = [config.tp_size, config.pp_size, config.attn_cp_size]
        self._rank_root = root_key(ranks=repr(ranks), sizes=repr(sizes))
        self._counts_lookups = not any(ranks)
        self._pools: dict[str, Any] = {}
        self._client: Client | None = None

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self._pools[_KV] = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        self._pools[str(host_pool_name)] = host_pool
        if self._client:  # A draft model's pool may come later, though before any request.
            self.on_host_pools_registered()

    def on_host_pools_registered(self) -> None:
        self.close()
        groups = [pools.group_of(*each, self._page_tokens, self._window_tokens) for each in self._pools.items()]
        formats = {name: f"{type(pool).__name__} {pool.storage_format_tag}" for name, pool in self._pools.items()}
        self._root = root_key(rank=self._rank_root, formats=repr(sorted(formats.items())))
        self._client = Client(self._directory, self._namespace, groups, model=self._model_name)

    def batch_exists(self, keys: list[str], extra_info: hicache.HiCacheStorageExtraInfo | None = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[hicache.PoolTransfer] | None = None,
        extra_info: hicache.HiCacheStorageExtraInfo | None = None,
    ) -> hicache.PoolTransferResult:
        """`keys` continue the prefix that SGLang has itself. Positions count pages from there."""
        if not (client := self._usable_client()) or not keys:
            return hicache.PoolTransferResult(0, {}, [])
        rules = [GroupRule(_KV, "paged"), *filter(None, map(_rule_of, pool_transfers or ()))]
        prefix = _prefix(extra_info)
        chain = self._keys([*prefix, *keys])
        held = {name: [range(len(prefix))] for name in self._pools if name != hicache.PoolName.MAMBA}
        match = client.lookup(chain, held, count=self._counts_lookups).result()
        match.release()
        present = [np.frombuffer(match.tiers[rule.name], np.uint8)[len(prefix) :] > 0 for rule in rules]
        if not self._counts_lookups:
            # The other pools' objects are touched when they are loaded, since most of them are not needed.
            client.touch({_KV: chain})
        positions, kv_pages = ResumeRule(rules).positions(present)[0].tolist(), _longest(rules[:1], present[:1])
        by_pool = {rule.name: _longest([rule], [row[:kv_pages]]) for rule, row in zip(rules, present, strict=True)}
        return hicache.PoolTransferResult(max(positions, default=0), by_pool, positions)

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._load(hicache.PoolTransfer(_KV, host_indices, keys=keys))

    def batch_get_v2(self, transfers: list[hicache.PoolTransfer], extra_info: object = None) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            results.setdefault(transfer.name, []).extend(self._load(transfer))
        return results

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: hicache.HiCacheStorageExtraInfo | None = None
    ) -> list[bool]:
        return self._store(hicache.PoolTransfer(_KV, host_indices, keys=keys), _prefix(extra_info))

    def batch_set_v2(
        self, transfers: list[hicache.PoolTransfer], extra_info: hicache.HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            results.setdefault(transfer.name, []).extend(self._store(transfer, _prefix(extra_info)))
        return results

    def clear(self) -> None:
        """Erases this model's objects on this machine. SGLang reports an error to the caller."""
        with Admin(self._directory) as admin:
            admin.ask(protocol.Evict(self._namespace), protocol.Evicted)

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, *_arguments: object, **_options: object) -> Any:
        raise NotImplementedError("with interface_v1, SGLang moves pages by batch_get_v1 and batch_set_v1")

    set = batch_get = batch_set = get

    def _load(self, transfer: hicache.PoolTransfer) -> list[bool]:
        if not (client := self._usable_client()) or not transfer.keys:
            return [False] * len(transfer.keys or ())
        columns = Columns(transfer.name, self._keys(transfer.keys), self._slots(transfer))
        failed = client.load_keys([columns]).future.result()
        if not self._counts_lookups and transfer.name != _KV:
            client.touch({transfer.name: columns.keys})
        return [(transfer.name, row) not in failed for row in range(len(transfer.keys))]

    def _store(self, transfer: hicache.PoolTransfer, prefix: Sequence[str]) -> list[bool]:
        if not (client := self._usable_client()) or not transfer.keys:
            return [False] * len(transfer.keys or ())
        keys = self._keys(transfer.keys)
        parents = (self._keys(prefix[-1:]) or self._root) + keys[:-KEY_BYTES]
        blocks = range(len(prefix), len(prefix) + len(transfer.keys))
        columns = Columns(transfer.name, keys, self._slots(transfer), blocks, parents)
        # A request's salt is in its hashes, but SGLang does not say what it is.
        outcomes = client.store_columns([columns], tenant=UNLABELLED).future.result()[transfer.name]
        return [outcome != Outcome.DROPPED for outcome in outcomes]

    def _usable_client(self) -> Client | None:
        return None if self._weights_changed.is_set() else self._client

    def _keys(self, hashes: Sequence[str]) -> bytes:
        return b"".join(hashlib.sha256(self._root + each.encode()).digest()[:KEY_BYTES] for each in hashes)

    def _slots(self, transfer: hicache.PoolTransfer) -> np.ndarray:
        return pools.slots_of(self._pools[transfer.name], transfer.host_indices)


def _prefix(extra_info: hicache.HiCacheStorageExtraInfo | None) -> Sequence[str]:
    return (extra_info and extra_info.prefix_keys) or ()


def _rule_of(transfer: hicache.PoolTransfer) -> GroupRule | None:
    """None for a pool that never decides a hit."""
    if transfer.hit_policy == hicache.PoolHitPolicy.TRAILING_PAGES:
        return GroupRule(transfer.name, "window", len(transfer.keys or ()) or 1)
    return GroupRule(transfer.name, "paged") if transfer.hit_policy == hicache.PoolHitPolicy.ALL_PAGES else None


def _longest(rules: list[GroupRule], present: list[np.ndarray]) -> int:
    return int(ResumeRule(rules).positions(present)[0].max(initial=0))
