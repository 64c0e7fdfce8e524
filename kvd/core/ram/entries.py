"""The list of groups, pins and quotas as checksummed lines. Many objects depend on each, so it is kept in copies."""

import zlib
from collections.abc import Iterable

import msgspec

from kvd.protocol import Count
from kvd.scope import Scope
from shm.headers import GroupInfo

_END = b"end"


class GroupEntry(msgspec.Struct, tag="group"):
    group: GroupInfo


class Rule(msgspec.Struct, tag="rule", frozen=True):
    """For a namespace or a tenant. A lifted rule stays listed, so that an older copy cannot bring it back."""

    namespace: str | None = None
    pinned: bool = False
    quota_bytes: Count | None = None
    tenant: Count | None = None
    changed_ms: Count = 0  # Unix time

    @property
    def scope(self) -> Scope:
        return Scope(self.namespace, self.tenant)

    @property
    def lifted(self) -> bool:
        return not self.pinned and self.quota_bytes is None


Entry = GroupEntry | Rule
_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


def encode_entries(entries: Iterable[Entry]) -> bytes:
    texts = map(msgspec.json.encode, entries)
    return b"".join(b"%08x %s\n" % (zlib.crc32(text), text) for text in texts) + _END + b"\n"


def decode_entries(data: bytes) -> tuple[list[Entry], bool]:
    """The intact entries, and whether those are all."""
    lines = data.splitlines()
    entries = [entry for line in lines if (entry := _parse(line))]
    return entries, lines[len(entries) :] == [_END]


def _parse(line: bytes) -> Entry | None:
    check, _, text = line.partition(b" ")
    try:
        return _decoder.decode(text) if check == b"%08x" % zlib.crc32(text) else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
