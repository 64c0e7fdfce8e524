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
