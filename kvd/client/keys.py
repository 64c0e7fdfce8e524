"""Block keys: a SHA-256 chain over token blocks, rooted in all else that decides a block's content."""

import struct
from array import array
from collections.abc import Sequence
from hashlib import sha256

from kvd.protocol import KEY_BYTES

_ROOT, _BLOCK = b"\0", b"\1"


def root_key(**fields: str | bytes | int) -> bytes:
    """The start of a chain. Each field's name, type and value counts; their order does not."""
    digest = sha256(_ROOT)
    for name, value in sorted(fields.items()):
        if isinstance(value, bytes):
            tagged = b"b" + value
        elif isinstance(value, str):
            tagged = b"s" + value.encode(errors="surrogatepass")
        elif isinstance(value, int):
            tagged = b"i%d" % value
        else:
            raise TypeError(f"the field {name} is a {type(value).__name__}; a key takes str, bytes and int")
        for data in (name.encode(), tagged):
            digest.update(struct.pack("<Q", len(data)) + data)
    return digest.digest()[:KEY_BYTES]


def chain_keys(parent: bytes, tokens: Sequence[int], block_tokens: int = 64) -> bytes:
    """The keys of the whole blocks in `tokens`, concatenated. `parent` is a root, or the last key of a chain."""
    if len(parent) != KEY_BYTES:
        raise ValueError(f"a parent key has {KEY_BYTES} bytes, not {len(parent)}")
    if block_tokens < 1:
        raise ValueError(f"a block cannot have {block_tokens} tokens")
    try:
        data = array("I", tokens).tobytes()
    except (OverflowError, TypeError):
        raise ValueError("tokens must be integers from 0 to 2**32 - 1") from None
    block_bytes = 4 * block_tokens
    keys = []
    for end in range(block_bytes, len(data) + 1, block_bytes):
        parent = sha256(_BLOCK + parent + data[end - block_bytes : end]).digest()[:KEY_BYTES]
        keys.append(parent)
    return b"".join(keys)
