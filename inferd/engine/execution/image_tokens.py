"""What images change in a prefill step's inputs: token ids, rope positions and embeddings."""

import numpy as np
import torch

from inferd.engine.commands import Chunk, ChunkImage, Prefill
from inferd.engine.execution.gallery import Gallery
from inferd.engine.execution.workspace import Workspace
from inferd.models.batch import ImageTokens
from inferd.models.vision.tower import TowerConfig


def in_chunk(image: ChunkImage, chunk: Chunk) -> range:
    """The places in the cache that both have."""
    return range(max(image.span.start, chunk.start), min(image.span.end, chunk.start + len(chunk.tokens)))


def tokens_and_positions(chunk: Chunk, tower: TowerConfig | None) -> np.ndarray:
    """[2, T]. On a grid, all tokens of an image have the position of its first, and the text goes on past its edge."""
    tokens, positions = both = np.array([chunk.tokens, chunk.start + np.arange(len(chunk.tokens))])
    if tower and tower.rope_sections:
        positions -= chunk.lag
    for image in chunk.images:
        assert tower is not None
        places = in_chunk(image, chunk)
        first, end = places.start - chunk.start, places.stop - chunk.start
        tokens[first:end] = tower.pad_token_id
        if tower.rope_sections:
            positions[first:end] = image.span.start - image.lag
            positions[end:] -= image.span.lag
    return both


def image_tokens(space: Workspace, step: Prefill, gallery: Gallery | None) -> ImageTokens | None:
    """Every rank calls this. Only rank 0 has a gallery, and the others take its embeddings."""
    if not any(chunk.images for chunk in step.chunks):
        return None
    assert space.plan.tower is not None
    columns, parts, first_token = [], [], 0
    for chunk in step.chunks:
        for image in chunk.images:
            places, span = in_chunk(image, chunk), image.span
            own = range(places.start - span.start, places.stop - span.start)
            grid = span.start - image.lag + np.array(np.divmod(own, span.columns))
            columns.append(np.vstack([np.array(places) - chunk.start + first_token, grid]))
            parts.append((chunk.row, image.index, own))
        first_token += len(chunk.tokens)
    indices, heights, widths = space.upload(*np.concatenate(columns, axis=1))
    spec = space.plan.spec
    embeddings = torch.empty(len(indices), spec.hidden_size, dtype=spec.dtype, device=space.device)
    if gallery:
        for part, target in zip(parts, embeddings.split([len(own) for *_, own in parts]), strict=True):
            target.copy_(gallery.embeddings(*part), non_blocking=True)
    space.agree(embeddings)
    return ImageTokens(indices, embeddings, heights, widths, space.plan.tower.rope_sections)
