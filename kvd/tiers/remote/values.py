"""Objects as keys and values on the server. These run on worker threads, a batch at a time.

An object's first value holds its head and its first frame. Further frames lie under keys that name the generation and
are written before it, so a reader finds one writer's whole object or none, however many machines write at once.
"""

import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvd.core.tier import Progressed
from kvd.tiers import planes, stored
from kvd.tiers.remote.servers import Command, Servers
from kvd.tiers.stored import BadSource, Damaged, window
from kvd.tiers.workers import Steps, side_by_side
from shm.headers import GroupInfo, Header, stored_at_s

PATTERN = b"kvd1:*"

_NAME = re.compile(rb"kvd1:([0-9a-f]{32})(?::([0-9a-f]{16}):[0-9]+)?")
_IDLE_LIFE_S = 7 * 24 * 3600
_KEYS_PER_PIPELINE = 1024


class Lifetime(NamedTuple):
    """Every key expires, so that servers that evict only such keys make room too.

    Without an age limit that is a week after the last write or read. With one, reads prolong nothing.
    """

    max_age_s: int | None = None

    def left_s(self, header: Header) -> int:
        if self.max_age_s is None:
            return _IDLE_LIFE_S
        return int(stored_at_s(header.generation) + self.max_age_s - time.time())


class Wanted(NamedTuple):
    ticket: int
    group: GroupInfo
    key: bytes
    buffers: Sequence[memoryview]


class Offered(NamedTuple):
    ticket: int
    header: Header
    buffers: Sequence[memoryview]

    @property
    def group(self) -> GroupInfo:
        return self.header.group


class Gone(Exception):
    """The server has evicted or replaced the object, or a piece of it."""


def name(key: bytes) -> bytes:
    return b"kvd1:" + key.hex().encode()


def parse_name(text: bytes) -> tuple[bytes, int | None] | None:
    """The object's key, and the generation if it names a later frame. None for a name that is not kvd's."""
    match = _NAME.fullmatch(text)
    return (bytes.fromhex(match[1].decode()), int(match[2], 16) if match[2] else None) if match else None


def frame_names(header: Header) -> list[bytes]:
    """Of the frames after the first."""
    frames = range(1, len(stored.frame_spans(header.group)))
    return [b"%s:%016x:%d" % (name(header.key), header.generation, frame) for frame in frames]


def find(servers: Servers, keys: bytes, present: np.ndarray) -> Steps[None]:
    """Fills `present` as replies come, so that a caller who cannot wait has the start of the chain."""
    for start in range(0, len(present), _KEYS_PER_PIPELINE):
        stop = min(start + _KEYS_PER_PIPELINE, len(present))
        replies = yield from servers.run([("EXISTS", name(keys[16 * i : 16 * i + 16])) for i in range(start, stop)])
        present[start:stop] = [reply == 1 for reply in replies]


def read(
    servers: Servers, batch: Sequence[Wanted], lifetime: Lifetime, report: Callable[[Progressed], None]
) -> Steps[list[Header | Exception]]:
    values = yield from _get(servers, [name(wanted.key) for wanted in batch], lifetime)
    results: list[Header | Exception] = []
    for wanted, value in zip(batch, values, strict=True):
        try:
            results.append((yield from _read_one(servers, wanted, value, lifetime, report)))
        except Exception as error:
            results.append(error.with_traceback(None))
    return results


def write(
    servers: Servers, batch: Sequence[Offered], compress: bool, lifetime: Lifetime
) -> Steps[list[int | Exception]]:
    """For each object the bytes sent (0 if the server had it, or it is too old), or why it was not stored."""
    previous = yield from headers(servers, [offered.header.key for offered in batch])
    results: dict[int, int | Exception] = {}
    commands: dict[int, Command] = {}
    for number, ((_, header, buffers), old) in enumerate(zip(batch, previous, strict=True)):
        try:
            if isinstance(old, Exception):
                raise old
            results[number] = 0
            if (old is None or old.generation != header.generation) and lifetime.left_s(header) > 0:
                if not stored.is_intact(header, buffers):
                    raise BadSource
                sent_bytes = yield from _write_tail(servers, header, buffers, compress, lifetime)
                frame = _frame(buffers, stored.frame_spans(header.group)[0], compress)
                value = b"".join([stored.pack_head(header, compress), *frame])
                commands[number] = ("SET", name(header.key), value, "EX", max(lifetime.left_s(header), 1))
                results[number] = sent_bytes + len(value)
        except Exception as error:
            results[number] = error.with_traceback(None)
    replies = yield from servers.run(list(commands.values()))
    orphans = []
    for number, reply in zip(commands, replies, strict=True):
        if isinstance(reply, Exception):
            results[number] = reply
        elif isinstance(old := previous[number], Header):
            orphans += frame_names(old)
    yield from _unlink(servers, orphans)
    return [results[number] for number in range(len(batch))]


def drop(servers: Servers, bad: Sequence[tuple[bytes, int]]) -> Steps[None]:
    """Removes these generations of these keys, but not what has been stored since."""
    found = yield from headers(servers, [key for key, _ in bad])
    for (key, generation), header in zip(bad, found, strict=True):
        if isinstance(header, Header) and header.generation == generation:
            yield from _unlink(servers, [name(key), *frame_names(header)])


def _read_one(
    servers: Servers,
    wanted: Wanted,
    value: bytes | Exception | None,
    lifetime: Lifetime,
    report: Callable[[Progressed], None],
) -> Steps[Header]:
    def read_frame(frame_name: bytes, span: tuple[int, int], compressed: bool) -> Steps[None]:
        [frame] = yield from _get(servers, [frame_name], lifetime)
        _unframe(_content(frame), window(wanted.buffers, *span), compressed)
        report(Progressed(wanted.ticket, span[1] - span[0]))

    if value is None:
        raise Gone
    try:
        first = _content(value)
        head, head_bytes = stored.unpack_head(first, wanted.key)
    except Damaged:
        yield from _unlink(servers, [name(wanted.key)])
        raise
    try:
        if head.header.group.object_bytes != wanted.group.object_bytes:
            raise Damaged("it has the wrong size")
        spans, names = stored.frame_spans(wanted.group), frame_names(head.header)
        _unframe(first[head_bytes:], window(wanted.buffers, *spans[0]), head.compressed)
        yield from side_by_side([read_frame(*frame, head.compressed) for frame in zip(names, spans[1:], strict=True)])
        return stored.verified(head, wanted.group, wanted.buffers)
    except (Damaged, Gone):
        yield from drop(servers, [(wanted.key, head.header.generation)])
        raise


def _write_tail(
    servers: Servers, header: Header, buffers: Sequence[memoryview], compress: bool, lifetime: Lifetime
) -> Steps[int]:
    names, sent_bytes = frame_names(header), 0
    for frame_name, span in zip(names, stored.frame_spans(header.group)[1:], strict=True):
        value = b"".join(_frame(buffers, span, compress))
        [reply] = yield from servers.run([("SET", frame_name, value, "EX", max(lifetime.left_s(header), 1))])
        if isinstance(reply, Exception):
            yield from _unlink(servers, names)
            raise reply
        sent_bytes += len(value)
    return sent_bytes


def headers(servers: Servers, keys: Sequence[bytes]) -> Steps[list[Header | Exception | None]]:
    """None where the server has nothing, or nothing that can be read."""
    replies = yield from servers.run([("GETRANGE", name(key), 0, stored.MAX_HEAD_BYTES - 1) for key in keys])
    found: list[Header | Exception | None] = [None] * len(keys)
    for number, (key, reply) in enumerate(zip(keys, replies, strict=True)):
        try:
            found[number] = stored.unpack_head(_content(reply), key)[0].header
        except Damaged:
            pass
        except Exception as error:
            found[number] = error.with_traceback(None)
    return found


def _get(servers: Servers, names: Sequence[bytes], lifetime: Lifetime) -> Steps[list[bytes | Exception | None]]:
    # Not GETEX: a server that refuses writes should still serve reads.
    prolonged = names if lifetime.max_age_s is None else []
    replies = yield from servers.run([*(("GET", n) for n in names), *(("EXPIRE", n, _IDLE_LIFE_S) for n in prolonged)])
    return replies[: len(names)]


def _unlink(servers: Servers, names: Sequence[bytes]) -> Steps[None]:
    yield from servers.run([("UNLINK", n) for n in names])


def _content(reply: object) -> memoryview:
    if isinstance(reply, bytes):
        return memoryview(reply)
    if reply is None:
        raise Gone
    if isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE"):
        raise reply
    raise Damaged("its value is not a string")


def _frame(buffers: Sequence[memoryview], span: tuple[int, int], compress: bool) -> list[memoryview]:
    pieces = window(buffers, *span)
    return planes.compress(pieces) if compress else pieces


def _unframe(frame: memoryview, pieces: list[memoryview], compressed: bool) -> None:
    if compressed:
        return planes.decompress(frame, pieces)
    if len(frame) != sum(map(len, pieces)):
        raise Damaged("a frame has the wrong length")
    for piece in pieces:
        np.copyto(np.frombuffer(piece, np.uint8), np.frombuffer(frame, np.uint8, len(piece)))  # without the GIL
        frame = frame[len(piece) :]
