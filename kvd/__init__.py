"""A KV cache daemon. Programs use `kvd.client`."""

import shm  # noqa: F401  It finds the compilers a place to write, before any module here needs one.
