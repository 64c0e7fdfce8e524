"""Encodes a large reply in steps, since no other thread can run during one call of the encoder."""

import msgspec
from aiohttp import web

_ITEMS_AT_ONCE = 2048
_DEEPEST_STEP = 4
"""The long lists of a reply lie no deeper than `choices[0].logprobs.content`."""


def encode_in_steps(body: object) -> bytes:
    parts: list[bytes] = []
    _encode(body, parts, 0)
    return b"".join(parts)


def encoded_response(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json")


def _encode(value: object, parts: list[bytes], depth: int) -> None:
    encode = msgspec.json.encode
    if isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            parts += [b"," if start else b"[", encode(value[start : start + _ITEMS_AT_ONCE])[1:-1]]
        parts.append(b"]")
    elif depth >= _DEEPEST_STEP or not isinstance(value, list | dict) or not value:
        parts.append(encode(value))
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            parts += [b"," if index else b"{", encode(key), b":"]
            _encode(item, parts, depth + 1)
        parts.append(b"}")
    else:
        for index, item in enumerate(value):
            parts.append(b"," if index else b"[")
            _encode(item, parts, depth + 1)
        parts.append(b"]")
