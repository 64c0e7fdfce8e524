"""The error that kvd shows to people."""


class KvdError(Exception):
    """A problem whose message names the cause and, where there is one, the remedy. Shown without a traceback."""
