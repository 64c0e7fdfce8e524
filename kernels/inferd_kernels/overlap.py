"""Programmatic dependent launch: a kernel starts while the one before it ends, which hides the gap between them.

Launch with `launch_pdl=overlaps(device)`, and call `follow_previous_kernel` before touching anything that an earlier
kernel reads or writes.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from inferd_kernels.card import card_of


def overlaps(device: torch.device) -> bool:
    return card_of(device).overlaps_launches


@triton.jit
def follow_previous_kernel(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, then waits until the previous one has ended and its writes are visible."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def fetch_into_l2(pointers: tl.tensor) -> None:
    """Asks for these lines without waiting. It reads no value, so it may come before `follow_previous_kernel`."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
