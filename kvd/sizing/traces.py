"""Reads traces in Mooncake's format: a JSON object for each request, which names the blocks of its prompt."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from kvd import protocol
from kvd.errors import KvdError

_MAX_LINE_LETTERS = 4 << 20


class _Line(msgspec.Struct):
    input_length: protocol.Count
    hash_ids: Annotated[list[int | str], msgspec.Meta(max_length=protocol.MAX_CHAIN_BLOCKS)]
    # `kvd record` adds these.
    block_tokens: Annotated[int, msgspec.Meta(ge=1, le=protocol.MAX_BLOCK_TOKENS)] = 512
    token_bytes: protocol.Count = 0
    snapshot_bytes: protocol.Count = 0


class _TimedLine(_Line, kw_only=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # in milliseconds
    output_length: protocol.Count | None = None


class Prompt(NamedTuple):
    tokens: int
    chain: bytes  # as in the trace, the last block may be partial
    arrival_s: float = 0.0
    reply_tokens: int | None = None


@dataclass(frozen=True)
class Shape:
    """What a model keeps. A snapshot is all that it needs beside its blocks to resume: state, or a whole window."""

    token_bytes: int
    snapshot_bytes: int = 0


class Trace(NamedTuple):
    prompts: list[Prompt]
    block_tokens: int
    shape: Shape | None  # if the trace gives it


def read_trace(path: Path, block_tokens: int | None = None, timed: bool = False) -> Trace:
    """The first line gives the shape and, unless the caller does, the blocks' size.

    Only with `timed` are the prompts' arrivals and the lengths of their replies read.
    """
    trace = None
    for origin, line in _lines(path, _TimedLine if timed else _Line):
        shape = Shape(line.token_bytes, line.snapshot_bytes) if line.token_bytes else None
        trace = trace or Trace([], block_tokens or line.block_tokens, shape)
        if abs(len(line.hash_ids) - line.input_length / trace.block_tokens) > 1:
            raise KvdError(
                f"{origin}: {len(line.hash_ids)} hash_ids for {line.input_length} tokens do not fit blocks of "
                f"{trace.block_tokens}; give the trace's size with --block-tokens"
            )
        if shape != trace.shape:
            raise KvdError(f"{origin} was recorded from another model than the lines before it; replay each by itself")
        timing = (line.timestamp / 1000, line.output_length) if isinstance(line, _TimedLine) else (0.0, None)
        trace.prompts.append(Prompt(line.input_length, b"".join(_chained(line.hash_ids)), *timing))
    if trace is None or not any(prompt.tokens for prompt in trace.prompts):
        raise KvdError(f"{path} has no prompts")
    return trace


def _lines(path: Path, kind: type[_Line]) -> Iterator[tuple[str, _Line]]:
    decoder = msgspec.json.Decoder(kind, strict=False)  # Data frames write whole numbers as 512.0.
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_LETTERS), ""), 1):
                origin = f"{path}, line {number}"
                if text.strip():
                    yield origin, decoder.decode(text)
    except OSError as error:
        raise KvdError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise KvdError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        fields = "timestamp (in milliseconds), " * (kind is _TimedLine) + "input_length and hash_ids"
        raise KvdError(f"{origin}: {error}. Each line is one JSON object with {fields}") from None


def _chained(ids: list[int | str]) -> Iterator[bytes]:
    key = b""
    for block in ids:
        key = hashlib.blake2b(key + str(block).encode(), digest_size=protocol.KEY_BYTES).digest()
        yield key
