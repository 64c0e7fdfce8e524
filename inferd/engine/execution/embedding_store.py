"""Keeps what the vision tower made in kvd, for hits that end within an image, and for images that move in a chat."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from inferd.engine.planning import Plan
from inferd.engine.scheduling.origins import Origin
from inferd.models.cache_groups import BLOCK_TOKENS, blocks_for
from kvd.client import KEY_BYTES, Client, Columns, Forgetting, Group, chain_keys

_GROUP = "image_embeddings"
_ATTACH_S = 1.0


class EmbeddingStore:
    """An image is a chain of blocks under its own key, in the namespace and with the tenant of its prompt's KV.

    One thread does all in the order of the calls, so a load finds what was stored before it.
    """

    def __init__(self, beside: Client, team: str, plan: Plan, on_forget: Callable[[Forgetting], None]) -> None:
        self._beside, self._team, self._on_forget, self._dtype = beside, team, on_forget, plan.spec.dtype
        token_bytes = plan.spec.hidden_size * self._dtype.itemsize
        self._slots = np.zeros((blocks_for(plan.limits.max_image_tokens), 1, BLOCK_TOKENS * token_bytes), np.uint8)
        self._tokens = self._slots.reshape(-1, token_bytes)
        self._client: Client | None = None
        self._thread = ThreadPoolExecutor(1, "embeddings")

    def load(self, key: bytes, tokens: int, first: int) -> Future[Tensor | None]:
        """Those of an image's `tokens` from `first` on, if kvd has them all."""
        return self._thread.submit(self._load, key, tokens, first)

    def store(self, key: bytes, embeddings: Tensor, origin: Origin) -> Future[None]:
        return self._thread.submit(self._store, key, embeddings, origin)

    def close(self) -> None:
        self._thread.shutdown()
        if self._client:
            self._client.close()

    def _attached(self) -> Client:
        """Only from the first image on, since a client maps the whole pool."""
        if self._client is None:
            beside, groups = self._beside, [Group(_GROUP, "paged", [self._slots])]
            self._client = Client(
                beside.directory, beside.namespace, groups, model=beside.model, team=self._team, on_forget=self._forget
            )
            self._client.wait_attached(_ATTACH_S if beside.attached else 0)
        return self._client

    def _forget(self, notice: Forgetting) -> None:
        """The engine marks the requests that it covers. It is confirmed behind a store that has not seen that mark."""

        def confirm() -> None:
            self._thread.submit(notice.done)

        self._on_forget(Forgetting(notice.scope, confirm))

    def _load(self, key: bytes, tokens: int, first: int) -> Tensor | None:
        blocks = np.arange(first // BLOCK_TOKENS, blocks_for(tokens))
        keys = _chain(key, tokens)[blocks[0] * KEY_BYTES :]
        if self._attached().load_keys([Columns(_GROUP, keys, blocks)]).future.result():
            return None
        return torch.from_numpy(self._tokens[first:tokens].copy()).view(self._dtype)

    def _store(self, key: bytes, embeddings: Tensor, origin: Origin) -> None:
        client, tokens = self._attached(), len(embeddings)
        if origin.forgotten or not embeddings.isfinite().all():
            return
        blocks, keys = np.arange(blocks_for(tokens)), _chain(key, tokens)
        self._tokens[:tokens] = embeddings.view(torch.uint8).numpy()
        self._tokens[tokens : len(blocks) * BLOCK_TOKENS] = 0  # Another tenant's image may have been there.
        columns = Columns(_GROUP, keys, blocks, blocks, key + keys[:-KEY_BYTES])
        client.store_columns([columns], tenant=origin.tenant, urgent=True).future.result()  # Loads wait behind it.


def _chain(key: bytes, tokens: int) -> bytes:
    return chain_keys(key, range(blocks_for(tokens)), 1)
