"""A setting of glibc's allocator, for a process that makes and drops buffers of a few MiB all the time."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_large_buffers() -> None:
    """Otherwise glibc gives each frame's buffers back to the kernel, and the page faults cost more than the copies.

    These are the values at which glibc arrives by itself once a buffer of 32 MiB has been freed.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
