"""Rank 0's images: for each that a prompt is about to compute, its embeddings from kvd, or else its pixels."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from inferd.engine.execution.embedding_store import EmbeddingStore
from inferd.engine.limits import STEPS_IN_FLIGHT
from inferd.engine.messages import GivePixels, Pixels, WantPixels
from inferd.engine.planning import Plan
from inferd.engine.scheduling.sequence import Phase, Residence, Sequence
from inferd.models.vision.tower import Tower

LOAD_PATIENCE_S = 2.0
"""An image that kvd has not brought by then is encoded again."""
MAX_UNSTORED_BYTES = 512 << 20
"""The host memory of embeddings that wait for kvd. An image that would exceed it is not stored, unless none waits."""


@dataclass(eq=False)
class _Image:
    seq: Sequence
    home: Residence
    index: int
    load: Future[Tensor | None] | None
    """While it is not yet known whether kvd has it."""
    since_s: float = field(default_factory=time.monotonic)
    pixels: Pixels | None = None
    embeddings: Tensor | None = None
    """In host memory, and of its last tokens only if a hit covers the others."""


class Gallery:
    """It keeps an image only until its last token's step is launched, and nothing on the device between steps."""

    def __init__(self, tower: Tower, plan: Plan, device: torch.device, store: EmbeddingStore | None) -> None:
        assert plan.tower is not None
        self.encoded = 0
        self._tower, self._device, self._store = tower, device, store
        self._side_pixels = plan.tower.token_side_pixels
        self._ahead_tokens = STEPS_IN_FLIGHT * plan.limits.max_batched_tokens
        self._images: dict[tuple[int, int], _Image] = {}
        """By the sequence's row and the image's index."""
        self._copies: list[tuple[_Image, torch.cuda.Event | None]] = []
        """New embeddings on their way to the host, from where they are stored."""
        self._stores: list[tuple[Sequence, int, Future[None]]] = []
        """Each with the bytes that it holds."""
        self._unstored_bytes = 0
        """Of the copies and the stores together."""

    @property
    def is_busy(self) -> bool:
        return bool(self._copies or self._stores)

    @property
    def is_waiting(self) -> bool:
        """For kvd or for the server."""
        return any(image.index not in image.home.images_at_hand for image in self._images.values())

    def prepare(self, running: list[Sequence]) -> None:
        """Goes for the images of the next steps, and drops all others. Call it with no step left to launch."""
        known, self._images = self._images, {}
        for seq in running:
            if seq.request.images and seq.phase is Phase.PREFILL:
                home = seq.home
                start = home.computed + home.ahead
                for index in seq.images.between(start, start + self._ahead_tokens):
                    image = known.get((home.row, index))
                    if image is None or image.home is not home:
                        image = _Image(seq, home, index, self._load(seq, index, start))
                    self._images[home.row, index] = image

    def poll(self, ask: Callable[[WantPixels], object]) -> bool:
        """Returns whether an image has come to hand."""
        self._advance_stores(wait=False)
        arrived = False
        for image in self._images.values():
            if (load := image.load) and (load.done() or time.monotonic() > image.since_s + LOAD_PATIENCE_S):
                image.embeddings, image.load = load.result() if load.done() else None, None
                load.cancel()
                if image.embeddings is None:
                    ask(WantPixels(image.seq.request.id, image.index))
                else:
                    image.home.images_at_hand.add(image.index)
                    arrived = True
        return arrived

    def give(self, given: GivePixels) -> None:
        """The request may have ended or been preempted since it was asked."""
        for image in self._images.values():
            is_asked = image.load is None and image.index not in image.home.images_at_hand
            if is_asked and (image.seq.request.id, image.index) == (given.id, given.image):
                image.pixels = given.pixels
                image.home.images_at_hand.add(image.index)

    def embeddings(self, row: int, index: int, tokens: range) -> Tensor:
        """Of some of an image's tokens, in host memory. On a GPU they are there only in the stream's order."""
        image = self._images[row, index]
        if image.embeddings is None:
            image.embeddings = self._encode(image)
        skipped = image.seq.request.images[index].tokens - len(image.embeddings)
        return self._staged(image.embeddings[tokens.start - skipped : tokens.stop - skipped])

    def finish_stores(self) -> None:
        self._advance_stores(wait=True)

    def _load(self, seq: Sequence, index: int, start: int) -> Future[Tensor | None]:
        span = seq.request.images[index]
        if self._store:
            return self._store.load(seq.images.keys[index], span.tokens, max(0, start - span.start))
        absent: Future[Tensor | None] = Future()
        absent.set_result(None)
        return absent

    def _encode(self, image: _Image) -> Tensor:
        pixels, span = image.pixels, image.seq.request.images[image.index]
        assert pixels is not None
        image.pixels, on_gpu = None, self._device.type == "cuda"
        rgb = torch.empty(
            span.rows * self._side_pixels, span.columns * self._side_pixels, 3, dtype=torch.uint8, pin_memory=on_gpu
        )
        rgb.numpy().reshape(-1)[:] = np.frombuffer(pixels.rgb, np.uint8)
        scale, shift = self._staged(torch.tensor([pixels.scale, pixels.shift])).to(self._device, non_blocking=True)
        embeddings = self._tower(rgb.to(self._device, non_blocking=True).float().mul_(scale).add_(shift))
        self.encoded += 1
        event = None
        if on_gpu:
            on_host = torch.empty(embeddings.shape, dtype=embeddings.dtype, pin_memory=True)
            embeddings, event = on_host.copy_(embeddings, non_blocking=True), torch.cuda.Event()
            event.record()
        if self._store and (not self.is_busy or self._unstored_bytes + embeddings.nbytes <= MAX_UNSTORED_BYTES):
            self._copies.append((image, event))
            self._unstored_bytes += embeddings.nbytes
            image.seq.stores_under_way += 1
        return embeddings

    def _staged(self, values: Tensor) -> Tensor:
        """Copies only what is not pinned already, so it does not read what the GPU has yet to write."""
        return values.pin_memory() if self._device.type == "cuda" and not values.is_pinned() else values

    def _advance_stores(self, wait: bool) -> None:
        while self._copies:
            image, event = self._copies[0]
            if event and not event.query():
                if not wait:
                    break
                event.synchronize()
            del self._copies[0]
            assert self._store is not None and image.embeddings is not None
            stored = self._store.store(image.seq.images.keys[image.index], image.embeddings, image.seq.origin)
            self._stores.append((image.seq, image.embeddings.nbytes, stored))
        while self._stores and (wait or self._stores[0][-1].done()):
            seq, size_bytes, stored = self._stores.pop(0)
            stored.result()
            self._unstored_bytes -= size_bytes
            seq.stores_under_way -= 1
