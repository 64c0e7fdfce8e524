"""The error of this package."""


class PoolError(Exception):
    """A pool cannot be made or opened. The message names the cause and the remedy."""
