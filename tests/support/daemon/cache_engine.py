"""A stand-in for an engine's cache memory, on the CPU or the GPU, for tests of kvd's client."""

import math

import numpy as np
import pytest

from kvd.bench.copies import chain_items
from kvd.bench.shapes import Attention, DeltaNet
from kvd.client import chain_keys, root_key

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
WAIT_S = 60
# Neither object is a multiple of 4096 bytes, and the state has runs of only 16 bytes.
HYBRID = [Attention("kv", layers=3, heads=4, head_dim=5), DeltaNet("state", 3, 12, key_heads=4, head_dim=8)]


def to_host(array):
    return array if isinstance(array, np.ndarray) and not hasattr(array, "get") else array.get()


class CacheEngine:
    """Memory full of random bytes, with the groups that describe it."""

    def __init__(self, device, shapes=HYBRID, slots=12, seed=0):
        self.device = device
        self.buffers = []
        self._random = np.random.default_rng(seed)
        self.groups = [shape.group(self._allocate, slots) for shape in shapes]

    def _allocate(self, shape):
        array = self._random.bit_generator.random_raw(math.prod(shape) // 8).view(np.uint8).reshape(shape)
        if self.device == "gpu":
            import cupy

            array = cupy.asarray(array)
            cupy.cuda.runtime.deviceSynchronize()
        self.buffers.append(array)
        return array

    def objects(self, name):
        """[slots, parts, bytes of a part], worked out by numpy alone."""
        arrays = [to_host(array) for group in self.groups if group.name == name for array in group.arrays]
        return np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=2)


class Prompt:
    def __init__(self, blocks, salt=0):
        self.root = root_key(salt=salt)
        self.chain = chain_keys(self.root, range(64 * blocks))

    def items(self, **pairs):
        """`pairs` gives each group's (block, slot) pairs."""
        return [item for name in pairs for item in chain_items(name, self.root, self.chain, pairs[name])]


def in_place(blocks):
    return [(block, block) for block in range(blocks)]


def restore(client, prompt, after=None, **pairs):
    """Looks the prompt up and loads the pairs. Returns what did not arrive."""
    return client.load(client.lookup(prompt.chain).result(WAIT_S), pairs, after).future.result(WAIT_S)
