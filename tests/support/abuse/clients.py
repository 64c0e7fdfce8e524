"""Each function is one client's one visit. It gives the status and the error's code, or None if it got no status."""

import asyncio
import contextlib
import functools
import json
import random
import re
import socket
from urllib.parse import urlsplit

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODY_BYTES = 16 << 20
_ASK = {"messages": [{"role": "user", "content": "hi"}]}
_WIDE = _ASK | {"n": 128, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


@contextlib.asynccontextmanager
async def connected(url, receive_bytes=None):
    where, client = urlsplit(url), socket.socket()
    client.setblocking(False)
    if receive_bytes:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    with contextlib.closing(client):
        await asyncio.get_running_loop().sock_connect(client, (where.hostname, where.port))
        reader, writer = await asyncio.open_connection(sock=client)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


async def send(writer, path, body, missing_bytes=0):
    data = memoryview(body if isinstance(body, bytes) else json.dumps(body).encode())
    head = f"POST {path} HTTP/1.1\r\nHost: inferd\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write(head.encode())
    data = data[: len(data) - missing_bytes]
    for start in range(0, len(data), 1 << 18):
        writer.write(data[start : start + (1 << 18)])
        await writer.drain()


async def outcome(reader):
    """Reads a reply, and drops it."""
    start = await reader.read(1 << 16)
    if not start:
        return None
    if (status := int(start[9:12])) == 200:
        while await reader.read(1 << 20):
            pass
        return status, None
    while not start.endswith(b"}}"):
        start += await reader.readexactly(1)
    return status, (code := re.search(rb'"code":"(\w+)"', start)) and code[1].decode()


async def visit(url, path, body, missing_bytes=0):
    with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
        async with connected(url) as (reader, writer):
            await send(writer, path, body, missing_bytes)
            return await outcome(reader)


@functools.cache
def _filled(before, item, after, count=None):
    count = count or (BODY_BYTES - len(before) - len(after)) // len(item)
    return before + item * count + after


async def emoji_to_tokenize(url):
    return await visit(url, "/tokenize", _filled(b'{"prompt":"', "\N{GRINNING FACE}".encode(), b'"}', 4_000_000))


async def huge_whole_reply(url):
    return await visit(url, CHAT, _WIDE)


async def large_whole_reply(url):
    """Just within the limit."""
    return await visit(url, CHAT, _WIDE | {"max_tokens": 380})


async def wide_stream(url):
    return await visit(url, CHAT, _WIDE | {"stream": True, "max_tokens": 200})


async def unread_stream(url):
    """Returns when the server has hung up."""
    with contextlib.suppress(ConnectionError):
        async with connected(url, receive_bytes=4096) as (_, writer):
            writer.transport.pause_reading()
            await send(writer, CHAT, _ASK | {"n": 128, "ignore_eos": True, "stream": True})
            while True:  # Only a write shows that the other side is gone.
                await asyncio.sleep(0.2)
                writer.write(b"\r\n")
                await writer.drain()


async def slow_schemas_then_gone(url):
    def tool(number):
        patterns = [{"type": "string", "pattern": f"{random.getrandbits(16)}{n}"} for n in range(250)]
        parameters = {"type": "object", "properties": {"a": {"allOf": patterns}}}
        return {"type": "function", "function": {"name": f"f{number}", "parameters": parameters}}

    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(visit(url, CHAT, _ASK | {"tools": list(map(tool, range(6)))}), 0.3)


async def stalled_upload(url):
    return await visit(url, COMPLETIONS, _filled(b'{"prompt":"', b"a", b'"}'), missing_bytes=1)


async def idle_connection(url):
    with contextlib.suppress(ConnectionError):
        async with connected(url) as (reader, _):
            await reader.read()


async def near_stop_strings(url, token_of_a):
    stops = ["a" * 1020 + f"b{number}" for number in range(64)]
    body = {"prompt": "a", "max_tokens": 1500, "ignore_eos": True, "stop": stops, "logit_bias": {token_of_a: 100}}
    return await visit(url, COMPLETIONS, body)


async def flood_of_lists(url, count=None):
    before = json.dumps(_ASK | {"max_tokens": 1})[:-1].encode() + b',"chat_template_kwargs":{"a":['
    return await visit(url, CHAT, _filled(before, b"[[]],", b"[]]}}", count))


async def most_lists_allowed(url):
    return await flood_of_lists(url, 166_000)


@functools.cache
def _most_keys():
    return json.dumps(_ASK | {"max_tokens": 1, "chat_template_kwargs": {"a": dict.fromkeys(range(499_000))}}).encode()


async def most_keys_allowed(url):
    return await visit(url, CHAT, _most_keys())


async def most_prompts(url):
    return await visit(url, COMPLETIONS, {"prompt": [[1, 2, 3]] * 2048, "max_tokens": 16})
