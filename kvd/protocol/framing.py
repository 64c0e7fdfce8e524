"""A message as one frame: a fixed `Envelope`, then a MessagePack body."""

import struct
from typing import NamedTuple

import msgspec

from kvd.protocol.common import MAX_REQUEST_BYTES, Error, Message, Ok
from kvd.protocol.engines import EngineReply, EngineRequest
from kvd.protocol.operators import AdminReply, AdminRequest

VERSION = 1

Request = EngineRequest | AdminRequest
Reply = Ok | Error | EngineReply | AdminReply


class Envelope(NamedTuple):
    """Ids of one client rise. A repeated id gets the first reply again, or `duplicate`, and never acts twice."""

    epoch: int  # random for each run of the daemon; a reply always carries the present one
    client: int  # random, below 2**63
    request: int


class ProtocolError(Exception):
    """The peer sent something that cannot be served."""

    def __init__(self, error: Error, envelope: Envelope | None = None) -> None:
        super().__init__(error.message)
        self.error = error
        self.envelope = envelope or Envelope(0, 0, 0)


_MAGIC = b"kvd\0"
_HEAD = struct.Struct("<4sIQQQ")
_encoder = msgspec.msgpack.Encoder()
_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_replies: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def encode(envelope: Envelope, body: Message) -> bytes:
    return _HEAD.pack(_MAGIC, VERSION, *envelope) + msgspec.msgpack.encode(body)


def encode_into(frame: bytearray, envelope: Envelope, body: Message) -> None:
    """`encode`, into memory that is used again and again."""
    frame[: _HEAD.size] = _HEAD.pack(_MAGIC, VERSION, *envelope)
    _encoder.encode_into(body, frame, _HEAD.size)


def decode_request(frame: bytes | memoryview) -> tuple[Envelope, Request]:
    envelope = _open(frame)
    if len(frame) > MAX_REQUEST_BYTES:
        message = f"the request has {len(frame)} bytes; the limit is {MAX_REQUEST_BYTES}"
        raise ProtocolError(Error("limit", message), envelope)
    try:
        return envelope, _requests.decode(memoryview(frame)[_HEAD.size :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(Error("malformed", str(error)[:200]), envelope) from None


def decode_reply(frame: bytes | memoryview) -> tuple[Envelope, Reply]:
    envelope = _open(frame)
    try:
        return envelope, _replies.decode(memoryview(frame)[_HEAD.size :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(Error("malformed", str(error)[:200]), envelope) from None


def _open(frame: bytes | memoryview) -> Envelope:
    if len(frame) < _HEAD.size or frame[:4] != _MAGIC:
        raise ProtocolError(Error("malformed", "the frame does not begin with kvd's envelope"))
    _, version, *fields = _HEAD.unpack_from(frame)
    envelope = Envelope(*fields)
    if version != VERSION:
        message = f"protocol version {version} met version {VERSION}; run the same release of kvd on both sides"
        raise ProtocolError(Error("version", message), envelope)
    return envelope
