"""What the kernels know of a GPU, and every choice that follows from it. No other file asks for a capability."""

import math
import re
from dataclasses import dataclass
from functools import cache

import torch

MAX_MULTIPROCESSORS = 192
"""Scratch memory is planned for so many. A card with more has work for only so many in one wave."""
SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99, (12, 1): 99}
"""The shared memory that one program may have, for each compute capability that the kernels are checked for."""
OLDEST_CAPABILITY = min(SHARED_KIB)
_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10
_OPERATIONS_PER_CLOCK = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}
"""Of one multiprocessor, in bfloat16 with float32 sums. The others and the H20 do 1,024, and GeForce cards 512."""


@dataclass(frozen=True)
class Card:
    multiprocessors: int = MAX_MULTIPROCESSORS
    capability: tuple[int, int] = (9, 0)
    cuda_version: tuple[int, ...] = (13, 0)
    """Of torch's build."""

    @property
    def shared_bytes(self) -> int:
        """A capability that is not listed counts as the first of its generation, or else as the smallest."""
        return SHARED_KIB.get(self.capability, SHARED_KIB.get((self.capability[0], 0), 99)) << 10

    @property
    def has_large_tiles(self) -> bool:
        """Whether attention takes the tiles that were tuned on an H100, and long chunks go to cuDNN."""
        return self.capability[0] in (_HOPPER, _BLACKWELL)

    @property
    def native_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends."""
        return self.capability[0] >= _HOPPER

    @property
    def cublas_has_block_scales(self) -> bool:
        return self.capability[0] == _HOPPER and self.cuda_version >= (12, 9)

    @property
    def fuses_long_gates(self) -> bool:
        """Whether our gate and up projection of a long chunk is known to match cuBLAS's speed."""
        return self.capability[0] == _HOPPER

    @property
    def splits_four_bit_rows_by_warp(self) -> bool:
        """Whether `few_rows_int4` is known to be the faster kernel."""
        return self.capability[0] == _HOPPER

    @property
    def most_four_bit_rows(self) -> int:
        """In a tile. A B200 keeps the decoded weights in its tensor memory too, where 128 rows leave no room."""
        return 64 if self.capability[0] in (_BLACKWELL, 11) else 128

    @property
    def has_large_fp8_tiles(self) -> bool:
        """Whether four warps can hold a tile of 128 outputs, as FP8 experts do best with."""
        return self.capability[0] == _HOPPER

    @property
    def must_await_products(self) -> bool:
        """Whether a loop over decoded weights must wait for its products at each step.

        On Hopper, Triton lets them run on while the next step overwrites the registers that they read, and a row
        is then wrong now and again (github.com/triton-lang/triton/issues/9433).
        """
        return self.capability[0] == _HOPPER

    @property
    def scan_stages(self) -> int:
        """Gated DeltaNet's chunks in flight. A third takes Hopper's shared memory."""
        return 3 if self.capability[0] == _HOPPER else 2

    def flashinfer_variants(self, head_dim: int, asked_for: bool) -> list[str]:
        """Those to try, the fastest first. On Hopper our own kernels are as fast, but for heads of 128."""
        if self.capability[0] != _HOPPER:
            return ["fa2"]
        if asked_for:
            return ["fa3", "fa2"] if head_dim <= 256 else ["fa2"]
        return ["fa3"] if head_dim == 128 else []


def break_even_tokens(device: torch.device) -> float:
    """At so many tokens, a step's arithmetic takes as long as reading its bfloat16 weights, by the nominal rates."""
    properties = torch.cuda.get_device_properties(device)
    per_clock = _OPERATIONS_PER_CLOCK.get((properties.major, properties.minor), 1024)
    if "GeForce" in properties.name:
        per_clock = 512
    elif re.search(r"\bH20\b", properties.name):
        per_clock = 1024
    bytes_per_ms = 2 * properties.memory_clock_rate * properties.memory_bus_width // 8
    operations_per_ms = per_clock * properties.multi_processor_count * properties.clock_rate
    return operations_per_ms / bytes_per_ms if bytes_per_ms else math.inf


RTX_3090 = Card(82, (_AMPERE, 6))


@cache
def card_of(device: torch.device) -> Card:
    """Triton's interpreter, which runs the kernels on a CPU, is taken for an RTX 3090."""
    if device.type != "cuda":
        return RTX_3090
    properties = torch.cuda.get_device_properties(device)
    version = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    multiprocessors = min(properties.multi_processor_count, MAX_MULTIPROCESSORS)
    return Card(multiprocessors, (properties.major, properties.minor), version)
