"""JSON bodies and server-sent events."""

import uuid
from typing import Any

import msgspec
from aiohttp import web

Json = dict[str, Any]


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def data_event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def named_event(body: Json) -> bytes:
    return b"event: " + body["type"].encode() + b"\n" + data_event(body)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def new_call_id(prefix: str) -> str:
    """Shorter than other ids, since some servers that a chat may move on to take 40 characters at most."""
    return new_id(prefix)[: len(prefix) + 24]
