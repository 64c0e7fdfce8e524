"""Errors of `inferd bench`, shown as one message."""


class BenchError(Exception):
    """A measurement could not be made."""


class RefusedError(BenchError):
    """The server is too busy for a request."""
