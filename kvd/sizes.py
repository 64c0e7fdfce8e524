"""Byte counts as people type and read them."""

import re

MAX_BYTES = 1 << 62
_PREFIXES = "KMGTP"
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Read `500G`, `1.5 TiB` or `512gb`. As in GNU tools, G and GiB are 1024**3 bytes and GB is 1000**3."""
    match = _SIZE.fullmatch(text.strip().replace("_", ""))
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a size; write one like 500G, 1.5 TiB or 512gb")
    number, prefix, binary, byte = match.groups()
    unit = (1000 if byte and not binary else 1024) ** (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
    whole, _, fraction = number.partition(".")
    size_bytes: int = int(whole + fraction) * unit // 10 ** len(fraction)
    if size_bytes > MAX_BYTES:
        raise ValueError(f"{text!r} is larger than the limit of {format_size(MAX_BYTES)}")
    return size_bytes


def format_size(size_bytes: float) -> str:
    """`1.5 GiB`, which `parse_size` reads back."""
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size_bytes) >= 1024**power:
            return f"{size_bytes / 1024**power:.1f} {_PREFIXES[power - 1]}iB"
    return f"{size_bytes:.0f} B"
