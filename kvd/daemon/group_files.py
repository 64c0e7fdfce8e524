"""Keeps groups, pins and quotas in two files with the same checksummed lines, since many objects depend on each."""

import os
import zlib
from pathlib import Path

import msgspec

from kvd.core.ram.namespaces import Entry, GroupEntry
from kvd.daemon.directory import GROUP_FILES

_MAX_BYTES = 64 << 20
_END = b"end"
_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


def save_entries(directory: Path, entries: list[Entry]) -> None:
    texts = map(msgspec.json.encode, entries)
    data = b"".join(b"%08x %s\n" % (zlib.crc32(text), text) for text in texts) + _END + b"\n"
    for name in GROUP_FILES:
        draft = directory / f"{name}.new"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o640), "wb") as file:
            file.write(data)
        draft.replace(directory / name)


def load_entries(directory: Path) -> list[Entry]:
    """The copy fills in only where the first file is damaged. Both are then written anew."""
    entries: dict[bytes | str, Entry] = {}
    for name in GROUP_FILES:
        lines = _read(directory / name).splitlines()
        whole = [entry for line in lines if (entry := _parse(line))]
        for entry in whole:
            entries.setdefault(entry.group.tag if isinstance(entry, GroupEntry) else entry.namespace, entry)
        if lines[len(whole) :] == [_END]:
            break
    if entries and _read(directory / GROUP_FILES[0]) != _read(directory / GROUP_FILES[1]):
        save_entries(directory, list(entries.values()))
    return list(entries.values())


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES)
    except FileNotFoundError:
        return b""


def _parse(line: bytes) -> Entry | None:
    check, _, text = line.partition(b" ")
    try:
        return _decoder.decode(text) if check == b"%08x" % zlib.crc32(text) else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
