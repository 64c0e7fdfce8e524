"""Made-up weights for `--load-format dummy`: the same after a restart, and at every tensor-parallel size."""

import hashlib

import torch

from inferd.weights.names import canonical
from inferd.weights.tensors import Stored

# Change this with any fill, so that caches written with the old values stop matching.
VERSION = 1


class DummyTensors:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device if device.type == "cuda" else "cpu")

    def read(self, stored: Stored, out: torch.Tensor | None = None) -> torch.Tensor:
        return self._make(stored) if out is None else out.copy_(self._make(stored))

    def _make(self, stored: Stored) -> torch.Tensor:
        if self.device.type == "meta":
            return torch.empty(stored.local_shape, dtype=stored.dtype, device=self.device)
        # Every rank makes the whole tensor, since a generator cannot skip to a slice's values.
        stack = (stored.experts,) if stored.experts else ()
        whole = torch.empty((*stack, *stored.shape), dtype=stored.dtype, device=self.device)
        seed = hashlib.sha256(canonical(stored.name).encode()).digest()[:7]
        stored.fill(whole, self._generator.manual_seed(int.from_bytes(seed)))
        if whole.shape == stored.local_shape:
            return whole
        axis = len(stack)
        if stored.columns is not None:
            whole = whole.narrow(axis + 1, stored.columns.start, len(stored.columns))
        rows = stored.rows or [range(stored.shape[0])]
        return torch.cat([whole.narrow(axis, part.start, len(part)) for part in rows], axis)

    def has(self, name: str) -> bool:
        return False

    def pass_over(self, module: str, copy_of: str | None = None) -> None:
        """Nothing is made that is not read."""

    def digest(self) -> str:
        # A seed gives other values on another kind of device, and torch does not promise them across versions.
        kind = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return hashlib.sha256(f"dummy {VERSION} {kind} {torch.__version__}".encode()).hexdigest()
