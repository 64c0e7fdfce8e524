"""Errors that are shown to the user as one message, with no traceback."""


class StartupError(Exception):
    """inferd cannot start with this model, these flags or this machine. The message names the cause."""
