"""Engines and file systems choose names, and these must not act on a terminal or break a metric's label."""


def printable(text: str) -> str:
    """Control characters, and bytes of a path that are not UTF-8, become escapes such as `\\x1b`."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
